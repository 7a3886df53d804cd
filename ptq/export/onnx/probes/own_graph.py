"""The calls that the export of an ONNX source is checked on.

Around the layers, that file is the source's own graph. Nothing was traced, so no branch can have
been lost, and the user's batches suffice. Made-up ones could break the graph's unstated rules.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ptq.equivalence import Findings
from ptq.execution.batches import Batch, call, is_graph, named_inputs
from ptq.execution.resizing import with_axes
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.probes.calls import Depth, Probe, Probes
from ptq.models.graphs.model import is_past, is_present


class OwnGraphProbes(Probes):
    def __init__(self, model: Any, graph: Graph, data: Sequence[Batch]) -> None:
        self.model, self.interface, self.has_past, self.embedded = model, graph.interface, False, {}
        whole = [Batch((), model.completed(named_inputs(model, batch))) for batch in data]
        self._check_names(whole[0], graph)
        shapes = self.interface.shapes.items()
        fixed = {
            (name, i): n
            for name, own in shapes
            for i, n in enumerate(own)
            if isinstance(n, int) and n > 0
        }
        self.data = [with_axes(model, batch, fixed) for batch in whole]
        self.example = self.data[0]
        if not any(map(is_past, named_inputs(model, data[0]))):
            steps = _later_step(model, self.example.kwargs)
            self.data = [*self.data, *(step for step in steps if _fits(step, fixed))]

    def all(self, findings: Findings) -> Iterator[Probe]:
        return self.given()

    def given(self) -> Iterator[Probe]:
        return (Probe(batch, Depth.END_TO_END) for batch in self.data)

    def plain(self) -> Batch:
        return self.example


def probes_for(model: Any, graph: Graph, data: Sequence[Batch]) -> Probes:
    return (OwnGraphProbes if is_graph(model) else Probes)(model, graph, data)


def _later_step(model: Any, first: dict[str, Any]) -> Iterator[Batch]:
    """For a decoder with a past, the call that gives it one more token."""
    pasts = [name for name in first if is_past(name)]
    outputs = call(model, Batch((), first)) if pasts else {}
    presents = [tensor for name, tensor in outputs.items() if is_present(name)]
    if not pasts or len(pasts) != len(presents):
        return
    step = {name: t[:, -1:] if name.endswith("_ids") else t for name, t in first.items()}
    step |= dict(zip(pasts, presents, strict=True))
    changes = {
        "position_ids": lambda positions: positions + 1,
        "attention_mask": lambda mask: torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1),
        "use_cache_branch": torch.ones_like,
    }
    yield Batch((), {name: changes[name](t) if name in changes else t for name, t in step.items()})


def _fits(batch: Batch, fixed: dict[tuple[str, int], int]) -> bool:
    return all(batch.kwargs[name].shape[axis] == size for (name, axis), size in fixed.items())
