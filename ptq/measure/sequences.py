"""Giving each tensor its own padding masks, in a model that may take several sequences."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ptq.execution.batches import Batch, calls_watched, named_inputs
from ptq.execution.hooks import outputs_hooked
from ptq.execution.padding import Span, named_token_masks, stretched
from ptq.measure.mask_reach import MaskExperiment, Place, Reach, has_several_sequences

MasksOf = Callable[[nn.Module, Tensor], list[Tensor] | None]


class Sequences:
    """Gives a model's outputs, and the inputs of some of its layers, their own masks."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module] = ()) -> None:
        self.model, self.layers = model, list(layers)
        self._reach: dict[tuple[str, ...], dict[str, Reach]] = {}
        """By a batch's input names, and then by mask."""
        self._experimenting = False

    def masks_in(self, batch: Batch) -> Callable[..., list[Tensor]]:
        """A function that gives the masks of an output, or of the input of one call of a layer.

        It takes the output's name; or the layer, the call's number and the input. A convolution's
        masks are [batch, *its input's places]. The first padded batch runs the model a few times.
        """
        inputs = named_inputs(self.model, batch)
        masks, key = named_token_masks(inputs), tuple(inputs)
        if masks and key not in self._reach and all(mask.shape[1] > 1 for mask in masks.values()):
            self._reach[key] = self._experiment(batch, masks)
        reach, pixels = self._reach.get(key, {}), inputs.get("pixel_mask")
        is_padded = pixels is not None and pixels.dim() == 3 and not pixels.all()

        def masks_at(where: Any, number: int = 0, x: Tensor | None = None) -> list[Tensor]:
            found = (_fitted(masks[n], reach.get(n, Reach()), (where, number), x) for n in masks)
            own = [mask for mask in found if mask is not None]
            if is_padded and pixels is not None and x is not None and _spatial_axes(where) == 2:
                is_whole_image = len(x) == len(pixels) and x.shape[2:] != (1, 1)
                own += [stretched(pixels != 0, x.shape[2:])] if is_whole_image else []
            return own

        return masks_at

    @contextmanager
    def followed(self) -> Iterator[MasksOf]:
        """Follow the model's calls, and yield a function to call once for each call of a layer.

        It returns the masks of that layer's input, or None if the call is part of an experiment
        and has to be ignored.
        """
        masks: Callable[..., list[Tensor]] | None = None
        several, calls = False, Counter[nn.Module]()

        def on_call(batch: Batch) -> None:
            nonlocal masks, several
            masks = self.masks_in(batch)
            several = has_several_sequences(named_inputs(self.model, batch))
            calls.clear()

        def on_return(*_: Any) -> None:
            # What runs next may be a part of the model on new data, as the encoder in `generate`.
            nonlocal masks
            masks = None if several else masks

        def masks_of(layer: nn.Module, x: Tensor) -> list[Tensor] | None:
            if self._experimenting:
                return None
            calls[layer] += 1
            return masks(layer, calls[layer] - 1, x) if masks else []

        with calls_watched(self.model, on_call), outputs_hooked([self.model], on_return):
            yield masks_of

    def _experiment(self, batch: Batch, masks: Mapping[str, Tensor]) -> dict[str, Reach]:
        self._experimenting = True
        try:
            return MaskExperiment(self.model, self.layers, batch).reaches(masks)
        finally:
            self._experimenting = False


def _fitted(mask: Tensor, reach: Reach, place: Place, x: Tensor | None) -> Tensor | None:
    """The mask as it applies to `x`, the tensor at this place. None if it does not."""
    is_convolution, (samples, length) = _spatial_axes(place[0]) > 0, mask.shape
    if place in reach.excluded:
        return None
    if x is None or x.dim() < 3:
        return None if is_convolution else mask
    if reach.spans is None:  # the model takes no other length, so only the shapes can tell
        span = next((Span(axis, 1) for axis in range(2, x.dim()) if x.shape[axis] == length), None)
    else:
        span = reach.spans.get(place)
    if is_convolution:
        if span is None or span.axis < 2 or len(x) != samples:
            return None
        shape = [size if i in (0, span.axis) else 1 for i, size in enumerate(x.shape) if i != 1]
        return span.fitted(mask, x.shape[span.axis]).reshape(shape).expand(samples, *x.shape[2:])
    if span is None or span.axis > 1 or x.shape[1 - span.axis] != samples:
        return mask
    # A longer sequence with no whole ratio has been padded to a multiple, and not stretched.
    is_padded = not span.repeats and x.shape[span.axis] >= length
    return mask if is_padded else span.fitted(mask, x.shape[span.axis])


def _spatial_axes(layer: Any) -> int:
    """1 to 3 for a convolution, float or quantized, and otherwise 0."""
    return len(getattr(layer, "kernel_size", ()))
