"""Which mask belongs to which tensor, in a model that takes several sequences.

Shapes cannot tell, since a source may be as long as its target, a text as long as an image's
patches, and a strided convolution shortens its sequence. So it is found by experiment: a mask and
its input are cut short, and the layer inputs and model outputs that change their shape belong to
that mask.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.errors import warn
from ptq.execution.batches import (
    Batch,
    calls_watched,
    device_of,
    map_leaves,
    named_inputs,
    named_outputs,
    with_tensors,
)
from ptq.execution.hooks import inputs_hooked, outputs_hooked
from ptq.execution.padding import (
    Span,
    inputs_named_for,
    is_mask,
    named_token_masks,
    sequence_axes,
    stretched,
)
from ptq.execution.patching import inference, left_as_it_was

_MOST_GUESSES = 64
_DESCRIBE_TOKENS = ("token_type_ids", "position_ids")  # these are no sequences of their own

Place = tuple[nn.Module | str, int]
"""A layer and the number of its call, or an output's name and 0."""
MasksOf = Callable[[nn.Module, Tensor], list[Tensor] | None]


class Reach(NamedTuple):
    """Where one mask applies."""

    apart: Container[Place] = ()
    """The places that hold another sequence. At any other, the mask applies if it fits."""
    spans: Mapping[Place, Span] | None = None
    """How each place holds its sequence, at whatever length. None if that is not known."""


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
            several = _several_sequences(named_inputs(self.model, batch))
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
        inputs, reach = named_inputs(self.model, batch), dict[str, Reach]()
        if (whole := self._seen(batch, Tensor.size)) is None:
            return reach  # whoever runs the batch reports why it fails
        for name, mask in masks.items():
            # After a stride, one position fewer may change nothing, so half is cut if it can be.
            lengths = dict.fromkeys((-(-mask.shape[1] // 2), mask.shape[1] - 1))
            guesses = (
                g for n in lengths for g in islice(_shortened(inputs, name, n), _MOST_GUESSES)
            )
            for guess in guesses:
                if short := self._seen(with_tensors(batch, guess.values()), Tensor.size):
                    cut = mask.shape[1] - guess[name].shape[1]
                    spans = {p: s for p in whole if (s := _span(whole[p], short.get(p, ()), cut))}
                    own = [n for n in _sequences(inputs) if guess[n].shape != inputs[n].shape]
                    longer = [
                        p
                        for p, s in spans.items()
                        if whole[p][s.axis] > (s.repeats or math.inf) * mask.shape[1]
                    ]
                    spans |= self._with_offsets(batch, own, mask, spans) if longer else {}
                    reach[name] = Reach({p for p in whole if short.get(p) == whole[p]}, spans)
                    break
            else:
                if sum(bool(sequence_axes(mask, inputs[n])) for n in _sequences(inputs)) > 1:
                    warn(
                        f"cannot tell which input {name} masks, as several have its length and "
                        "the model takes no shorter one. So no position counts as its padding."
                    )
                    reach[name] = Reach(whole, {})
                elif _several_sequences(inputs):  # as in Whisper, whose encoder reads its padding
                    reach[name] = Reach((), {})
        return reach

    def _with_offsets(
        self, batch: Batch, names: list[str], mask: Tensor, spans: Mapping[Place, Span]
    ) -> dict[Place, Span]:
        """Find where each sequence starts: change what is under the padding, and see what moves."""
        inputs = named_inputs(self.model, batch)
        for name in names:
            x, axis = inputs[name], sequence_axes(mask, inputs[name])[0]
            real = (mask if axis else mask.T).reshape(
                [n if i in (0, axis or 1) else 1 for i, n in enumerate(x.shape)]
            )
            inputs[name] = x.where(
                real.to(x.device), x + 1 if x.is_floating_point() else (x == 0).to(x)
            )

        def totals(x: Tensor) -> list[Tensor]:
            """For each axis, the sums over all others."""
            return (
                [x.float().movedim(axis, 0).flatten(1).sum(dim=1) for axis in range(x.dim())]
                if x.dim() > 1
                else []
            )

        before, after = (
            self._seen(each, totals) or {} for each in (batch, with_tensors(batch, inputs.values()))
        )
        found, never_padded = {}, mask.all(dim=0, keepdim=True).cpu()
        for place, span in spans.items():
            if span.repeats and before.get(place) and after.get(place):
                still = (before[place][span.axis] == after[place][span.axis]).cpu()
                options = [
                    span._replace(offset=n)
                    for n in range(len(still) - span.repeats * mask.shape[1] + 1)
                ]
                agreement = [
                    int((each.fitted(never_padded, len(still)) == still).sum()) for each in options
                ]
                found[place] = options[agreement.index(max(agreement))] if options else span
        return found

    def _seen(self, batch: Batch, describe: Callable[[Tensor], Any]) -> dict[Place, Any] | None:
        """Run the model on the batch, and describe the tensor at each place. None if it fails."""
        seen, device = defaultdict[nn.Module, list[Any]](list), device_of(self.model)
        self._experimenting = True
        try:
            with (
                inference(self.model),
                left_as_it_was(self.model),
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                inputs_hooked(self.layers, lambda layer, x: seen[layer].append(describe(x))),
            ):
                # A deep copy, because the model adds to a KV cache among its arguments.
                args, kwargs = copy.deepcopy(map_leaves(lambda t: t.detach().to(device), batch))
                # `forward` skips the model's own hooks, which would take this for the user's call.
                outputs = named_outputs(self.model.forward(*args, **kwargs))
        except Exception:
            return None
        finally:
            self._experimenting = False
        found: dict[Place, Any] = {(name, 0): describe(t) for name, t in outputs.items()}
        return found | {(m, i): item for m, each in seen.items() for i, item in enumerate(each)}


def _span(whole: Sequence[int], short: Sequence[int], cut: int) -> Span | None:
    """From a tensor's shapes with the whole sequence, and with `cut` positions fewer."""
    axes = [axis for axis, (a, b) in enumerate(zip(whole, short, strict=False)) if a != b]
    if len(axes) != 1:
        return None
    repeats, rest = divmod(whole[axes[0]] - short[axes[0]], cut)
    return Span(axes[0], None if rest or repeats < 1 else repeats)


def _fitted(mask: Tensor, reach: Reach, place: Place, x: Tensor | None) -> Tensor | None:
    """The mask as it applies to `x`, the tensor at this place. None if it does not."""
    is_convolution, (samples, length) = _spatial_axes(place[0]) > 0, mask.shape
    if place in reach.apart:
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
    return (
        span.fitted(mask, x.shape[span.axis])
        if span.repeats or x.shape[span.axis] < length
        else mask
    )


def _spatial_axes(layer: Any) -> int:
    """1 or 2 for a convolution, float or quantized, and otherwise 0."""
    return len(getattr(layer, "kernel_size", ()))


def _sequences(inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the inputs that may be sequences, or become ones as images do."""
    data = [name for name in inputs if not is_mask(name) and not name.endswith(_DESCRIBE_TOKENS)]
    return [name for name in data if inputs[name].dim() > 1]


def _several_sequences(inputs: Mapping[str, Tensor]) -> bool:
    return len(_sequences(inputs)) > 1


def _shortened(inputs: Mapping[str, Tensor], mask: str, size: int) -> Iterator[dict[str, Tensor]]:
    """Yield the inputs with `mask` and some others cut to `size`, likeliest first.

    The fewest inputs are cut first, so that the first guess that the model accepts leaves the other
    sequences alone.
    """
    axes = {name: sequence_axes(inputs[mask], x) for name, x in inputs.items()}
    length = inputs[mask].shape[1]
    for name in filter(is_mask, inputs):  # a mask of all pairs of positions has two such axes
        if name not in named_token_masks(inputs) and inputs[name].shape[-2:] == (length, length):
            axes[name] = [-2, -1]
    fitting = [name for name in inputs if axes[name] and name != mask]
    sequences = [name for name in _sequences(inputs) if name in fitting]
    named = inputs_named_for(mask, inputs)
    owners = [name for name in sequences if name in named] if named else sequences
    owners.sort(key=lambda name: inputs[name].is_floating_point())  # token ids first
    always = [mask, *(n for n in named if n in fitting and n.endswith(_DESCRIBE_TOKENS))]
    rest = [name for name in fitting if name not in always]
    rest.sort(key=lambda name: owners.index(name) if name in owners else len(owners))
    groups = chain.from_iterable(combinations(rest, size + 1) for size in range(len(rest)))
    for group in (group for group in groups if group[0] in owners):
        shorter = dict(inputs)
        for name in (*always, *group):
            for axis in axes[name]:
                shorter[name] = shorter[name].narrow(axis, 0, size).contiguous()
        yield shorter
