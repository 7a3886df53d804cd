"""How much error each layer makes by rounding its inputs, and by rounding its weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq.execution.hooks import inputs_hooked
from ptq.execution.padding import real_rows
from ptq.layers import QuantLayer, parts_of
from ptq.measure.routed import RoutedSequences

_MOST_ROWS, _MOST_PIXELS = 64, 1024
_ERROR_EVERY = 4  # calls. Measuring a layer's error takes two more matmuls

Gather = Callable[[Any], list[Any]]
"""Takes this process's item, and returns that of every process."""


def _alone(item: Any) -> list[Any]:
    return [item]


def excerpt(layer_input: Tensor, spatial: int, masks: list[Tensor]) -> Tensor:
    """A small part of an input that the layer can still take: some tokens, or part of an image."""
    if not spatial:
        rows = real_rows(layer_input, masks)
        return rows[:: len(rows) // _MOST_ROWS + 1].clone()
    for mask in masks:
        layer_input = layer_input.where(mask.to(layer_input.device)[:, None], 0)
    image = layer_input.reshape(-1, *layer_input.shape[-1 - spatial :])[:1]
    corner: Any = (..., *[slice(round(_MOST_PIXELS ** (1 / spatial)))] * spatial)
    return image[corner].clone()


def can_take(layer: QuantLayer, x: Tensor) -> bool:
    """Whether `x` is not empty, and is large enough for a convolution's kernel and padding."""
    geometry = layer.geometry
    sizes = x.shape[x.dim() - geometry.spatial :]
    can_pad = all(n > max(pad) for n, pad in zip(sizes, geometry.padding, strict=True))
    return x.numel() > 0 and can_pad and all(n > 0 for n in geometry.output_sizes(sizes))


def relative_error(layer: QuantLayer, error: Tensor, x: Tensor) -> float:
    """The size of an output `error`, relative to the layer's unrounded output for `x`.

    This is an RMS of per-token ratios, so that one huge token cannot hide the other tokens' errors.
    A token with an output smaller than the median is measured against the median.
    """
    output = parts_of(layer).unrounded_output(x)
    noise, size = (layer.geometry.channels_last(t).square().sum(dim=-1) for t in (error, output))
    return (noise / size.clamp(min=size.median())).nan_to_num(0, 0).mean().sqrt().item()


def input_figures(layer: QuantLayer, x: Tensor, part: Tensor | None) -> dict[str, float]:
    """Measure what rounding does to a layer's input `x`.

    Returns the shares of `x` that are clipped and flushed to zero, and the relative output error.
    The error is measured only on `part`, an excerpt of `x`, if one is given.
    """
    parts = parts_of(layer)
    if not parts.inputs.rounds:
        return dict.fromkeys(("clipped", "flushed", "input_error"), 0.0)
    fmt, (whole, whole_scale) = parts.inputs.scheme.format, parts.inputs.prepare(x)
    sizes = (whole.detach() / whole_scale).abs_()
    shares = [_share_above(sizes, n) for n in (fmt.largest * 1.001, 0, fmt.smallest_step / 2)]
    figures = {"clipped": shares[0], "flushed": shares[1] - shares[2]}
    if part is None:
        return figures
    smoothed, scale = parts.inputs.prepare(part)
    error = parts.float_product(parts.inputs.scheme.fake_quantize(smoothed, scale) - smoothed)
    return figures | {"input_error": relative_error(layer, error, smoothed)}


def _share_above(sizes: Tensor, bound: float) -> float:
    """On a CPU, NumPy compares and counts several times as fast as torch."""
    count = np.count_nonzero(sizes.numpy() > bound) if sizes.is_cpu else (sizes > bound).sum()
    return int(count) / max(1, sizes.numel())


def note(layer: QuantLayer, **figures: object) -> None:
    """Update fields of the layer's recorded statistics, if it has statistics."""
    if layer.record.statistics is not None:
        statistics = layer.record.statistics.model_copy(update=figures)
        layer.record = layer.record.model_copy(update={"statistics": statistics})


class InputFigures:
    """Measures each quantized layer's `input_figures` on data that calibration has not seen."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {m: name for name, m in model.named_modules() if isinstance(m, QuantLayer)}
        self._sequences = RoutedSequences(model, self._names)
        self._found: dict[str, list[dict[str, float]]] = defaultdict(list)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Measure on the model's calls in the `with` block."""

        def observe(layer: QuantLayer, x: Tensor) -> None:
            if (masks := masks_of(layer, x)) is None:
                return
            if can_take(layer, part := excerpt(x, layer.geometry.spatial, masks)):
                whole = (part if masks else x) if layer.geometry.spatial else real_rows(x, masks)
                calls = self._found[self._names[layer]]
                calls.append(
                    input_figures(layer, whole, None if len(calls) % _ERROR_EVERY else part)
                )

        with self._sequences.followed() as masks_of, inputs_hooked(self._names, observe):
            yield

    def record(self, gather: Gather = _alone) -> None:
        """Put the figures in the layers' records, in place of calibration's."""
        parts = gather(self._found)
        for layer, name in self._names.items():
            if calls := [call for part in parts for call in part.get(name, ())]:
                each = {key: torch.tensor([c[key] for c in calls if key in c]) for key in calls[0]}
                each = {key: values.nan_to_num(0, 0) for key, values in each.items()}
                each["input_error"] = each["input_error"].square().mean().sqrt()
                note(layer, held_out=True, **{k: value.mean().item() for k, value in each.items()})


@contextmanager
def inputs_measured(model: nn.Module) -> Iterator[None]:
    """Record `InputFigures` for the data that runs in the `with` block."""
    with (figures := InputFigures(model)).watched():
        yield
    figures.record()
