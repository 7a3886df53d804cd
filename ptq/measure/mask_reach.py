"""Finding, by experiment, which tensors inside a model a padding mask belongs to.

Shapes cannot tell, since a source may be as long as its target, a text as long as an image's
patches, and a strided convolution shortens its sequence. So there are two experiments:

1. Cut the mask and its input short. The tensors that change their shape hold that sequence.
2. If such a tensor has extra positions, as for a class token, change the input under the padding.
   The positions whose values move show where the sequence starts.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.errors import warn
from ptq.execution.batches import (
    Batch,
    device_of,
    map_leaves,
    named_inputs,
    named_outputs,
    with_tensors,
)
from ptq.execution.hooks import inputs_hooked
from ptq.execution.padding import Span, inputs_named_for, is_mask, named_token_masks, sequence_axes
from ptq.execution.patching import inference, left_as_it_was

_MOST_GUESSES = 64
_DESCRIBE_TOKENS = ("token_type_ids", "position_ids")  # these are no sequences of their own

Inputs = Mapping[str, Tensor]
Place = tuple[nn.Module | str, int]
"""A layer and the number of its call, or an output's name and 0."""


class Reach(NamedTuple):
    """Where one mask applies."""

    excluded: Container[Place] = ()
    """The places that hold another sequence. At any other, the mask applies if it fits."""
    spans: Mapping[Place, Span] | None = None
    """How each place holds its sequence, at whatever length. None if that is not known."""


class MaskExperiment:
    """Runs a model on altered copies of one batch, and watches its outputs and `layers`' inputs."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], batch: Batch) -> None:
        self.model, self.layers, self.batch = model, layers, batch
        self.inputs = named_inputs(model, batch)

    def reaches(self, masks: Inputs) -> dict[str, Reach]:
        """Where each of the batch's masks applies."""
        if (shapes := self._run(self.batch, Tensor.size)) is None:
            return {}  # whoever runs the batch reports why it fails
        return {name: self._reach(name, mask, shapes) for name, mask in masks.items()}

    def _reach(self, name: str, mask: Tensor, shapes: Mapping[Place, torch.Size]) -> Reach:
        length = mask.shape[1]
        for shorter in _guesses(self.inputs, name):
            if short_shapes := self._run(self._batch_with(shorter), Tensor.size):
                break
        else:
            return self._reach_at_fixed_length(name, mask, shapes)
        cut = length - shorter[name].shape[1]
        spans = {p: s for p in shapes if (s := _span(shapes[p], short_shapes.get(p, ()), cut))}
        if any(s.repeats and shapes[p][s.axis] > s.repeats * length for p, s in spans.items()):
            masked = [n for n in _sequences(shorter) if shorter[n].shape != self.inputs[n].shape]
            spans |= self._with_offsets(spans, mask, masked)
        return Reach({p for p in shapes if short_shapes.get(p) == shapes[p]}, spans)

    def _reach_at_fixed_length(self, name: str, mask: Tensor, places: Container[Place]) -> Reach:
        """The model takes no shorter input, so the inputs' shapes are the only evidence."""
        if sum(bool(sequence_axes(mask, self.inputs[n])) for n in _sequences(self.inputs)) > 1:
            warn(
                f"cannot tell which input {name} masks, as several have its length and "
                "the model takes no shorter one. So no position counts as its padding."
            )
            return Reach(places, {})
        # Whisper has several sequences, and its encoder reads its padding.
        return Reach(spans={} if has_several_sequences(self.inputs) else None)

    def _with_offsets(
        self, spans: Mapping[Place, Span], mask: Tensor, masked: list[str]
    ) -> dict[Place, Span]:
        """The second experiment. `masked` names the inputs that the mask covers."""
        changed = {name: _with_other_padding(self.inputs[name], mask) for name in masked}
        before = self._run(self.batch, _sums_along_each_axis) or {}
        after = self._run(self._batch_with(changed), _sums_along_each_axis) or {}
        found, never_padded = {}, mask.all(dim=0, keepdim=True).cpu()
        for place, span in spans.items():
            if span.repeats and before.get(place) and after.get(place):
                old, new = before[place][span.axis], after[place][span.axis]
                if old.shape != new.shape:  # its size depends on the data, as an expert's does
                    continue
                unmoved = (old == new).cpu()
                extra = len(unmoved) - span.repeats * mask.shape[1]
                options = [span._replace(offset=n) for n in range(extra + 1)]
                found[place] = _best_match(options, never_padded, unmoved) if options else span
        return found

    def _batch_with(self, changed: Inputs) -> Batch:
        return with_tensors(self.batch, {**self.inputs, **changed}.values())

    def _run(self, batch: Batch, describe: Callable[[Tensor], Any]) -> dict[Place, Any] | None:
        """Run the model on the batch, and describe the tensor at each place. None if it fails."""
        seen, device = defaultdict[nn.Module, list[Any]](list), device_of(self.model)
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
        found: dict[Place, Any] = {(name, 0): describe(t) for name, t in outputs.items()}
        return found | {(m, i): item for m, each in seen.items() for i, item in enumerate(each)}


def has_several_sequences(inputs: Inputs) -> bool:
    return len(_sequences(inputs)) > 1


def _sequences(inputs: Inputs) -> list[str]:
    """The names of the inputs that may be sequences, or become ones as images do."""
    data = [name for name in inputs if not is_mask(name) and not name.endswith(_DESCRIBE_TOKENS)]
    return [name for name in data if inputs[name].dim() > 1]


def _guesses(inputs: Inputs, mask: str) -> Iterator[Inputs]:
    """Yield the inputs with `mask` and some others cut short, likeliest first.

    The fewest inputs are cut first, so that the first guess that the model accepts leaves the other
    sequences alone.
    """
    length = inputs[mask].shape[1]
    axes = {name: sequence_axes(inputs[mask], x) for name, x in inputs.items()}
    for name in filter(is_mask, inputs):  # a mask of all pairs of positions has two such axes
        if name not in named_token_masks(inputs) and inputs[name].shape[-2:] == (length, length):
            axes[name] = [-2, -1]
    fitting = [name for name in inputs if axes[name] and name != mask]
    named = inputs_named_for(mask, inputs)
    # A guess cuts at least one input that may own the mask. Token ids are the likeliest.
    owners = [n for n in _sequences(inputs) if n in fitting and (n in named or not named)]
    owners.sort(key=lambda name: inputs[name].is_floating_point())
    always = [mask, *(n for n in named if n in fitting and n.endswith(_DESCRIBE_TOKENS))]
    optional = [*owners, *(name for name in fitting if name not in (*always, *owners))]
    # After a stride, one position fewer may change nothing, so half is cut if it can be.
    for size in dict.fromkeys((-(-length // 2), length - 1)):
        groups = chain.from_iterable(combinations(optional, n + 1) for n in range(len(optional)))
        for group in islice((group for group in groups if group[0] in owners), _MOST_GUESSES):
            shorter = dict(inputs)
            for name in (*always, *group):
                for axis in axes[name]:
                    shorter[name] = shorter[name].narrow(axis, 0, size).contiguous()
            yield shorter


def _span(whole: Sequence[int], short: Sequence[int], cut: int) -> Span | None:
    """How a tensor holds the sequence, from its shapes before and after `cut` positions went."""
    axes = [axis for axis, (a, b) in enumerate(zip(whole, short, strict=False)) if a != b]
    if len(axes) != 1:
        return None
    repeats, rest = divmod(whole[axes[0]] - short[axes[0]], cut)
    return Span(axes[0], None if rest or repeats < 1 else repeats)


def _with_other_padding(x: Tensor, mask: Tensor) -> Tensor:
    """`x` with different values wherever the mask marks padding."""
    axis = sequence_axes(mask, x)[0]  # 0 for [sequence, batch, ...]
    shape = [size if i in (0, axis or 1) else 1 for i, size in enumerate(x.shape)]
    real = (mask if axis else mask.T).reshape(shape).to(x.device)
    return x.where(real, x + 1 if x.is_floating_point() else (x == 0).to(x))


def _sums_along_each_axis(x: Tensor) -> list[Tensor]:
    """For each axis, a sum for each of its positions, over all the other axes."""
    axes = range(x.dim()) if x.dim() > 1 else ()
    return [x.float().movedim(axis, 0).flatten(1).sum(dim=1) for axis in axes]


def _best_match(options: list[Span], real: Tensor, unmoved: Tensor) -> Span:
    """The span that best lines the `real` positions up with those whose values did not move."""
    return max(options, key=lambda span: int((span.fitted(real, len(unmoved)) == unmoved).sum()))
