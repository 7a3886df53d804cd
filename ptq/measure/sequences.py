"""Which mask belongs to which tensor, in a model that takes several sequences.

Shapes cannot tell, since a source may be as long as its target, and a text as long as an image's
patches. So it is found by experiment: a mask and its input are cut by one position, and the layer
inputs and model outputs that change their shape belong to that mask. A batch that holds only one
sequence needs no experiment.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, combinations, islice
from typing import Any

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
from ptq.execution.padding import inputs_named_for, is_mask, named_token_masks, sequence_axes
from ptq.execution.patching import inference, left_as_it_was

_MOST_GUESSES = 64
_DESCRIBE_TOKENS = ("token_type_ids", "position_ids")  # these are no sequences of their own

Place = tuple[nn.Module | str, int]
"""A layer and the number of its call, or an output's name and 0."""
MasksOf = Callable[[nn.Module], list[Tensor] | None]


class Sequences:
    """Gives a model's outputs, and the inputs of some of its layers, their own masks."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module] = ()) -> None:
        self.model, self.layers = model, list(layers)
        self._apart: dict[tuple[str, ...], dict[str, set[Place]]] = {}
        """By a batch's input names, and then by mask: the places that hold another sequence."""
        self._experimenting = False

    def masks_in(self, batch: Batch) -> Callable[..., list[Tensor]]:
        """A function from an output's name, or a layer and its call's number, to its masks.

        The first padded batch of several sequences runs the model a few times.
        """
        inputs = named_inputs(self.model, batch)
        masks, key = named_token_masks(inputs), tuple(inputs)
        can_cut = masks and all(mask.shape[1] > 1 for mask in masks.values())
        if can_cut and key not in self._apart and _several_sequences(inputs):
            self._apart[key] = self._experiment(batch, masks)
        apart = self._apart.get(key, {})
        return lambda where, number=0: [
            mask for name, mask in masks.items() if (where, number) not in apart.get(name, ())
        ]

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

        def masks_of(layer: nn.Module) -> list[Tensor] | None:
            if self._experimenting:
                return None
            calls[layer] += 1
            return masks(layer, calls[layer] - 1) if masks else []

        with calls_watched(self.model, on_call), outputs_hooked([self.model], on_return):
            yield masks_of

    def _experiment(self, batch: Batch, masks: Mapping[str, Tensor]) -> dict[str, set[Place]]:
        inputs, apart = named_inputs(self.model, batch), dict[str, set[Place]]()
        if (whole := self._shapes(batch)) is None:
            return apart  # whoever runs the batch reports why it fails
        for name, mask in masks.items():
            guesses = islice(_shortened(inputs, name), _MOST_GUESSES)
            results = (self._shapes(with_tensors(batch, guess.values())) for guess in guesses)
            if short := next(filter(None, results), None):
                apart[name] = {place for place, shape in whole.items() if short.get(place) == shape}
            elif sum(bool(sequence_axes(mask, inputs[n])) for n in _sequences(inputs)) > 1:
                warn(
                    f"cannot tell which input {name} masks, as several have its length and the "
                    "model takes no shorter one. It is applied to all of them."
                )
        return apart

    def _shapes(self, batch: Batch) -> dict[Place, torch.Size] | None:
        """The shape at each place when the model runs on the batch. None if the model fails."""
        seen, device = defaultdict[nn.Module, list[torch.Size]](list), device_of(self.model)
        self._experimenting = True
        try:
            with (
                inference(self.model),
                left_as_it_was(self.model),
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                inputs_hooked(self.layers, lambda layer, x: seen[layer].append(x.shape)),
            ):
                # A deep copy, because the model adds to a KV cache among its arguments.
                args, kwargs = copy.deepcopy(map_leaves(lambda t: t.detach().to(device), batch))
                # `forward` skips the model's own hooks, which would take this for the user's call.
                outputs = named_outputs(self.model.forward(*args, **kwargs))
        except Exception:
            return None
        finally:
            self._experimenting = False
        shapes: dict[Place, torch.Size] = {(name, 0): t.shape for name, t in outputs.items()}
        return shapes | {(m, i): shape for m, each in seen.items() for i, shape in enumerate(each)}


def _sequences(inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the inputs that may be sequences, or become ones as images do."""
    data = [name for name in inputs if not is_mask(name) and not name.endswith(_DESCRIBE_TOKENS)]
    return [name for name in data if inputs[name].dim() > 1]


def _several_sequences(inputs: Mapping[str, Tensor]) -> bool:
    return len(_sequences(inputs)) > 1


def _shortened(inputs: Mapping[str, Tensor], mask: str) -> Iterator[dict[str, Tensor]]:
    """Yield the inputs with `mask` and some others one position shorter, likeliest first.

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
                shorter[name] = shorter[name].narrow(axis, 0, length - 1).contiguous()
        yield shorter
