"""The calls that a graph is checked on: the given ones, and others along its dynamic axes."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from torch import Tensor, nn

from ptq.equivalence.graph import Graph
from ptq.errors import PtqError, listing
from ptq.running.batches import Batch, named_inputs, with_tensors
from ptq.running.padding import mask_polarity
from ptq.running.resizing import accepts, resized
from ptq.sources import past


@contextmanager
def calls_for(model: nn.Module, graph: Graph, data: list[Batch]) -> Iterator[list[Batch]]:
    """While this is open, the model takes what the graph takes."""
    if not any(str(value.name).startswith(f"{past.PAST}.") for value in graph.inputs):
        for batch in data:
            _check_inputs(model, graph, batch)
        yield data + _other_shapes(model, graph, data[0])
        return
    others = _other_shapes(model, graph, data[0])
    tokens = [past.tokens_of(model, batch) for batch in (*data, *others)]
    with past.with_past(model):
        calls = []
        for index, (ids, mask) in enumerate(tokens):
            end, present = ids.shape[1], past.present_of(model, ids, mask)
            # A prompt, and then either one token, as in generation, or several at once.
            later = end - 1 if index != len(data) else end // 2
            spans = {(0, max(1, later)), (later, end)}
            calls += [past.step(ids, mask, *span, present) for span in sorted(spans)]
        _check_inputs(model, graph, calls[0])
        yield calls


def _check_inputs(model: nn.Module, graph: Graph, batch: Batch) -> None:
    given, wanted = list(named_inputs(model, batch)), [str(value.name) for value in graph.inputs]
    if set(given) != set(wanted):
        raise PtqError(
            f"{graph.path.name} takes {listing(wanted)}, but the batch has {listing(given)}. "
            "Is it the export of this model, and are these the inputs it was exported with?"
        )


def _other_shapes(model: nn.Module, graph: Graph, batch: Batch) -> list[Batch]:
    """A larger batch of shorter sequences with one of them padded, and a single short sample.

    Between them they differ from any traced shape, and they take the paths that an example of
    one shape with nothing padded does not. The model has to accept a shape for it to count.
    """
    inputs = named_inputs(model, batch)
    dynamic = {
        value.name: [
            i for i, dim in enumerate(value.shape or ()) if isinstance(dim, ir.SymbolicDim)
        ]
        for value in graph.inputs
    }

    waves = "input_values" in inputs  # a few samples of sound are too short for any model

    def reshaped(name: str, tensor: Tensor, single: bool, axes: list[int]) -> Tensor:
        for axis in set(dynamic[name]).intersection(axes):
            size = tensor.shape[axis]
            if axis == 0:
                tensor = resized(tensor, 0, 1 if single else 3 if size != 3 else 4)
            else:
                shorter = min(size - 2, 7) if single else min(size - 1, 96) * 2 // 3
                shorter = size * (1 + (not single)) // 3 if waves else shorter
                tensor = resized(tensor, axis, shorter if size > 4 else size + 1 + single)
        return _repadded(name, tensor, single)

    found = []
    for single in (False, True):
        for axes in ([0, 1], [0], [1]):
            other = with_tensors(batch, (reshaped(n, t, single, axes) for n, t in inputs.items()))
            if accepts(model, other):
                found.append(other)
                break
    return found


def _repadded(name: str, tensor: Tensor, single: bool) -> Tensor:
    """A mask with only the end of its last row padded. Cutting it may have left a row empty."""
    real = mask_polarity(name)
    if real is None or tensor.dim() != 2 or (tensor.is_floating_point() and tensor.min() <= 0):
        return tensor
    mask = tensor.new_full(tensor.shape, real)
    if not single:
        mask[-1, max(1, mask.shape[1] * 2 // 3) :] = not real
    return mask
