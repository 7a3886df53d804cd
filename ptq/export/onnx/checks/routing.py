"""Keeping PyTorch on the routes that a graph took through a mixture of experts.

Where two of a router's scores tie, either expert is a right choice, and the two runtimes may
differ. Everything after that would differ too. So in lockstep PyTorch takes the graph's choice, if
that is as good as its own by its own scores. Any other difference in the routes is an error.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.equivalence import relative_l2
from ptq.execution.choices import TOP_K, Choices, largest, ties
from ptq.execution.padding import real_tokens
from ptq.execution.patching import patched
from ptq.export.onnx.graph import Call, Graph
from ptq.layers import QuantLayer
from ptq.layers.experts import Experts, Routes, experts_in


class ExpertRows(NamedTuple):
    """How the rows that an expert's layer gets in PyTorch match those in the graph."""

    number: int
    """Of the call. The graph calls every expert each time, and PyTorch only those with a token."""
    selection: Tensor | None
    """Which of the graph's rows they are. None if the graph has no others."""
    masks: list[Tensor]


class Routing:
    """One run of the model, on the routes in the graph's `values`."""

    def __init__(
        self, graph: Graph, values: Mapping[str, Tensor], masks: list[Tensor], tolerance: float
    ) -> None:
        self.graph, self.values, self.masks, self.tolerance = graph, values, masks, tolerance
        self.rows: dict[str, ExpertRows] = {}
        """For each quantized layer of an expert, as of the latest call of its module."""
        self.idle: set[Call] = set()
        """The calls that the graph makes for experts that got no token."""
        self.errors: dict[Call, float] = {}
        """For each call of a module of experts, the weight of the routes that the graph missed."""
        self._choices = [values[name].long() for name in graph.top_k]
        self._calls: Counter[str] = Counter()

    @contextmanager
    def followed(self, model: nn.Module, layers: Mapping[str, QuantLayer]) -> Iterator[None]:
        names, hooks = {layer: name for name, layer in layers.items()}, []
        for stack, experts in experts_in(model).items():
            own = [[names[m] for m in each.modules() if m in names] for each in experts.children()]
            if any(own):
                # When the module is checked alone, only the graph knows its name in the model.
                name = stack or next((call.layer for call in self.graph.mixtures), "")
                hooks.append((experts, partial(self._routes, name, experts, own)))
        choices = Choices(self._chosen, TOP_K) if self._choices else nullcontext()
        with patched("routes", hooks), choices:
            yield

    def _routes(
        self, name: str, experts: Experts, layers: list[list[str]], *arguments: Any
    ) -> Routes:
        """`Experts.routes`, with the graph's choices. `layers` has the names for each expert."""
        this, routes = Call(name, self._calls[name]), Experts.routes(experts, *arguments)
        self._calls[name] += 1
        theirs = self.values.get(self.graph.mixtures.get(this, {}).get("chosen", ""))
        real = real_tokens(routes.chosen.shape[1], self.masks).to(routes.chosen.device)
        if theirs is None or theirs.shape != routes.chosen.shape:
            self.errors[this] = math.inf
        else:
            routes = routes._replace(chosen=theirs.to(routes.chosen))
            weights = routes.inputs.abs().amax(dim=2) if routes.shares is None else routes.shares
            self.errors[this] = relative_l2((weights * routes.chosen)[:, real], weights[:, real])
        for chosen, names in zip(routes.chosen, layers, strict=True):
            selection = None if self.graph.target.gathers_tokens else chosen.cpu()
            masks = [real[chosen][None]] if self.masks else []
            self.rows |= dict.fromkeys(names, ExpertRows(this.number, selection, masks))
            if not chosen.any():
                self.idle.update(Call(layer, this.number) for layer in names)
        return routes

    def _chosen(self, scores: Tensor, own: Tensor) -> Tensor:
        """The earliest of the graph's unused choices that only breaks ties differently, or `own`.

        Padded tokens may go anywhere, as their scores are undefined.
        """
        real = real_tokens(len(scores), self.masks).to(scores.device)
        for position, choice in enumerate(self._choices):
            choice = choice.to(own.device)
            if choice.shape == own.shape and ((choice >= 0) & (choice < scores.shape[-1])).all():
                tied = ties(scores, own, choice, self.tolerance * largest(scores))
                if tied[real].all() and choice.sort().values.diff().all():  # and none twice
                    del self._choices[position]
                    return choice
        return own


def ties_shaken(share: float, generator: torch.Generator) -> Choices:
    """While this is open, `topk` chooses at random among scores within about `share` of a tie."""

    def chosen(scores: Tensor, own: Tensor) -> Tensor:
        noise = torch.randn(scores.shape, generator=generator).to(scores.device)
        size = largest(scores).float().clamp(min=1e-30)  # scores of zero tie too
        return (scores + share * size * noise).topk(own.shape[-1]).indices

    return Choices(chosen, TOP_K)
