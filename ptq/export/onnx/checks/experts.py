"""Running each module of experts alone, on made-up routes that reach every one of its experts.

No input of the whole model is sure to do that, since its router may all but ignore an expert.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.equivalence import Findings
from ptq.execution.batches import Batch, call, calls_watched, named_inputs
from ptq.execution.onnx_session import Runtime, Session
from ptq.execution.patching import left_as_it_was
from ptq.export.onnx.checks.lockstep import Lockstep, followed_values
from ptq.export.onnx.graph import Graph, graph_outputs
from ptq.export.onnx.probes.calls import Depth, Probe
from ptq.layers import quant_layers
from ptq.layers.experts import Experts, is_stacked

_GAINS = (1.0, 30.0)  # the second reaches a clamp in the activation


def check_experts(
    model: nn.Module, graph: Graph, batch: Batch, runtime: Runtime, findings: Findings
) -> None:
    """Lockstep through each module, with optimization off and then on. `batch` gives the sizes."""
    if not graph.mixtures:
        return
    layers, calls, inputs = quant_layers(model), _calls_in(model, batch), named_inputs(model, batch)
    for this, marks in graph.mixtures.items():
        example = calls[this.layer][this.number :][:1]
        roles = [f"argument_{i}" for arguments in example for i in range(len(arguments))]
        if not example or marks.keys() != {*roles, "chosen", "output"}:
            findings.fail(this.layer, "experts", "its nodes do not match a call of the model's")
            continue
        module, alone = model.get_submodule(this.layer), graph.within(this)
        cuts = {marks[role]: f"{marks[role]}/probe" for role in roles}
        for optimize in (False, True):
            points = [marks["chosen"], *followed_values(alone, layers, only_codes=optimize)]
            part = graph.part([(marks["output"], cuts), *((name, {}) for name in points)])
            session, found = Session(runtime, part, optimize), Findings()
            for arguments in _made_up(module, example[0]):
                outputs = graph_outputs(expected := module(*arguments), ())
                if not expected.isfinite().all():
                    findings.skip("experts", "the model itself overflows on these loud inputs")
                    continue
                feeds = inputs | dict(zip(cuts.values(), arguments, strict=True))
                values = session.run({name: feeds[name] for name in session.inputs})
                values |= dict.fromkeys(outputs, values[marks["output"]])
                probe = Probe(Batch(arguments, {}), Depth.DEPLOYED, "routes to every expert")
                step = Lockstep(module, layers, alone, probe, values, found)
                step.on_codes("experts") if optimize else step.on_values()
            for record in found.verdict().layers:
                name = record.name if record.name in layers else this.layer
                detail = record.detail.replace("model output", "at its output")
                findings.add(name, "experts", record.error, record.tolerance, detail)


def _calls_in(model: nn.Module, batch: Batch) -> dict[str, list[tuple[Tensor, ...]]]:
    """What each module of experts is called with, call by call."""
    found = defaultdict(list)

    def on_call(name: str, given: Batch) -> None:
        found[name].append(Experts.arguments(*given.args, **given.kwargs))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, Experts) or is_stacked(module):
                hooks.enter_context(calls_watched(module, partial(on_call, name)))
        with left_as_it_was(model):
            call(model, batch)
    return found


def _made_up(module: Any, example: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Arguments in the example's shapes. Between them, they reach every expert at each gain."""
    generator, count = torch.Generator().manual_seed(0), module.num_experts
    like, *routing = example
    tokens, slots = routing[0].shape if routing else (len(like) // count, 1)
    size = like.float().square().mean().sqrt().item() or 1.0
    for gain in _GAINS:
        order = torch.randperm(count, generator=generator)
        rounds = math.ceil(count / (tokens * slots))
        for index in order[torch.arange(rounds * tokens * slots) % count].view(-1, tokens, slots):
            x = gain * size * torch.randn(like.shape, generator=generator)
            if routing:
                weights = torch.rand(index.shape, generator=generator) + 0.1
                yield x.to(like), index.to(routing[0]), weights.to(routing[1])
            else:  # presorted: zeros where a token is not routed
                chosen = torch.arange(count)[:, None] == index.T
                yield ((x * chosen.reshape(-1, 1)).to(like),)
