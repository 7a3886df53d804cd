"""How much error each layer makes by rounding its inputs, and by rounding its weights."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ptq.errors import warn
from ptq.execution.batches import Batch
from ptq.execution.hooks import inputs_hooked
from ptq.execution.padding import real_rows
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.layers.records import amend_record
from ptq.measure.evaluation import Evaluation, evaluate, far_from_float
from ptq.measure.routed import RoutedSequences

_MOST_ROWS, _MOST_PIXELS = 64, 32


def excerpt(layer_input: Tensor, spatial: int, masks: list[Tensor]) -> Tensor:
    """A small part of an input that the layer can still take: some tokens, or part of an image."""
    if not spatial:
        rows = real_rows(layer_input, masks)
        return rows[:: len(rows) // _MOST_ROWS + 1].clone()
    image = layer_input.reshape(-1, *layer_input.shape[-1 - spatial :])[:1]
    side = _MOST_PIXELS ** (3 - spatial)
    return (image[..., :side, :side] if spatial == 2 else image[..., :side]).clone()


def can_take(layer: QuantLayer, x: Tensor) -> bool:
    """Whether `x` is not empty, and is large enough for a convolution's kernel and padding."""
    geometry = layer.geometry
    spans = (
        gap * (size - 1) + 1
        for gap, size in zip(geometry.dilation, geometry.shape[2:], strict=True)
    )
    sizes = zip(x.shape[x.dim() - geometry.spatial :], spans, geometry.padding, strict=True)
    return x.numel() > 0 and all(n + sum(pad) >= span and n > max(pad) for n, span, pad in sizes)


def relative_error(layer: QuantLayer, error: Tensor, x: Tensor) -> float:
    """The size of an output `error`, relative to the layer's unrounded output for `x`.

    This is an RMS of per-token ratios, so that one huge token cannot hide the other tokens' errors.
    A token with an output smaller than the median is measured against the median.
    """
    output = parts_of(layer).unrounded_output(x)
    noise, size = (layer.geometry.channels_last(t).square().sum(dim=-1) for t in (error, output))
    return (noise / size.clamp(min=size.median())).nan_to_num(0, 0).mean().sqrt().item()


def input_figures(layer: QuantLayer, x: Tensor, part: Tensor) -> dict[str, float]:
    """Measure what rounding does to a layer's input `x`.

    Returns the shares of `x` that are clipped and flushed to zero, and the relative output error.
    The error is measured only on `part`, an excerpt of `x`.
    """
    parts = parts_of(layer)
    if not parts.inputs.rounds:
        return dict.fromkeys(("clipped", "flushed", "input_error"), 0.0)
    fmt, size = parts.inputs.scheme.format, torch.div(*parts.inputs.prepare(x)).abs()
    figures = {
        "clipped": (size > fmt.largest * 1.001).float().mean().item(),
        "flushed": ((size > 0) & (size <= fmt.smallest_step / 2)).float().mean().item(),
    }
    smoothed, scale = parts.inputs.prepare(part)
    error = parts.float_product(parts.inputs.scheme.fake_quantize(smoothed, scale) - smoothed)
    return figures | {"input_error": relative_error(layer, error, smoothed)}


def note(layer: QuantLayer, **figures: object) -> None:
    """Update fields of the layer's recorded statistics, if it has statistics."""
    if layer.record.statistics is not None:
        statistics = layer.record.statistics.model_copy(update=figures)
        layer.record = layer.record.model_copy(update={"statistics": statistics})


@contextmanager
def inputs_measured(model: nn.Module) -> Iterator[None]:
    """Measure each layer's `input_figures` on the held-out data that runs in the `with` block.

    On exit, they replace the figures in the layer's record.
    """
    found: dict[QuantLayer, list[dict[str, float]]] = defaultdict(list)
    layers = quant_layers(model).values()

    def observe(layer: QuantLayer, x: Tensor) -> None:
        if (masks := masks_of(layer)) is None:
            return
        if can_take(layer, part := excerpt(x, layer.geometry.spatial, masks)):
            whole = x if layer.geometry.spatial else real_rows(x, masks)
            found[layer].append(input_figures(layer, whole, part))

    with RoutedSequences(model, layers).followed() as masks_of, inputs_hooked(layers, observe):
        yield
    for layer, calls in found.items():
        means = {key: torch.tensor([c[key] for c in calls]).nan_to_num(0, 0) for key in calls[0]}
        means["input_error"] = means["input_error"].square().mean().sqrt()
        note(layer, held_out=True, **{key: value.mean().item() for key, value in means.items()})


def measure_held_out(
    model: nn.Module, reference: nn.Module, batches: list[Batch]
) -> Evaluation | None:
    """Record the distance from float and each layer's input figures, and warn if it is far."""
    if not batches:
        warn("there is no sample to spare, so the distance from float was not measured")
        return None
    with inputs_measured(model):
        distance = evaluate(model, reference, batches)
    amend_record(model, distance=distance.figures())
    if measured := far_from_float(distance.figures()):
        warn(
            f"the quantized model is far from float ({measured}). Check it on your task before "
            "you deploy it, or try more samples, a -best recipe, or ptq tune."
        )
    return distance
