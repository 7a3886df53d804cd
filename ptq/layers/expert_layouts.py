"""Experts in two further layouts. Each turns its module's arguments into those of `Experts`.

That happens in `__call__`, before any hook, so the rest of ptq sees only the usual arguments.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ptq.layers.experts import Experts
from ptq.layers.slices import linear_from


class FlatExperts(Experts):
    """DBRX's layout: three matrices, each with all the experts' rows one after another."""

    def __init__(self, stacked: Any) -> None:
        nn.Module.__init__(self)
        mlp, self.num_experts, self.names = stacked.mlp, stacked.num_experts, ("w1", "v1", "w2")
        size, self.width = len(mlp.w1) // self.num_experts, mlp.w1.shape[1]
        for index in range(self.num_experts):
            rows = slice(index * size, (index + 1) * size)
            layers = {n: linear_from(getattr(mlp, n), rows, n == "w2") for n in self.names}
            self.add_module(str(index), nn.ModuleDict(layers))
        self.activation = [mlp.activation_fn]

    @staticmethod
    def fits(module: Any) -> bool:
        shapes = {name: p.shape for name, p in module.named_parameters()} if _counts(module) else {}
        is_flat = shapes.keys() == {"mlp.w1", "mlp.v1", "mlp.w2"} and len({*shapes.values()}) == 1
        return is_flat and hasattr(module.mlp, "activation_fn")

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        y = super().__call__(hidden_states.reshape(-1, self.width), top_k_index, top_k_weights)
        return y.reshape(hidden_states.shape)

    def expert(self, index: int, x: Tensor) -> Tensor:
        gate, up, down = self.get_submodule(str(index)).children()
        return down(self.activation[0](gate(x)) * up(x))

    def example_arguments(self, x: Tensor, generator: torch.Generator) -> list[Any]:
        return [x[None], *super().example_arguments(x, generator)[1:]]


class SortedExperts(Experts):
    """JetMoE's layout: one projection of rows that come sorted by expert, with each one's count."""

    takes_any_token = False

    def __init__(self, stacked: Any) -> None:
        nn.Module.__init__(self)
        (self.num_experts, self.width, _), self.names = stacked.weight.shape, ("proj",)
        for index in range(self.num_experts):
            self.add_module(str(index), nn.ModuleDict({"proj": linear_from(stacked.weight, index)}))

    @staticmethod
    def fits(module: Any) -> bool:
        shapes = {name: p.shape for name, p in module.named_parameters()} if _counts(module) else {}
        keys = ("num_experts", "output_size", "input_size")
        return shapes == {"weight": tuple(getattr(module, key, None) for key in keys)}

    def __call__(self, inputs: Tensor, expert_size: Any, *weights: Tensor) -> Tensor:
        if weights:  # these are the usual arguments already
            return super().__call__(inputs, expert_size, *weights)
        ends = torch.tensor(expert_size, device=inputs.device).cumsum(dim=0)
        rows = torch.arange(inputs.shape[0], device=inputs.device)
        index = (rows[:, None] >= ends).sum(dim=1, keepdim=True)
        return super().__call__(inputs, index, torch.ones_like(inputs[:, :1]))

    def expert(self, index: int, x: Tensor) -> Tensor:
        return self.get_submodule(f"{index}.proj")(x)

    def example_arguments(self, x: Tensor, generator: torch.Generator) -> list[Any]:
        return [x, [1] * self.num_experts]


def _counts(module: nn.Module) -> bool:
    return isinstance(vars(module).get("num_experts"), int)
