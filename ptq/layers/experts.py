"""Mixture-of-experts weights, which transformers stacks into 3-D tensors, as linear layers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ptq.execution.paging import page_out, resident, source_of
from ptq.layers.base import QuantLayer
from ptq.layers.swap import swap_layers


class Experts(nn.Module):
    """Replaces a module of stacked experts with two linear layers for each expert.

    Its forward takes the stacked module's arguments. Expert i is the child named `i`.
    """

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.num_experts, self.names = stacked.num_experts, _names(stacked)
        for index in range(self.num_experts):
            layers = {name: _linear(stacked, name, index) for name in self.names}
            self.add_module(str(index), nn.ModuleDict(layers))
        # Borrow the activation from a copy with no parameters, so that the stacked weights can be
        # freed. The list keeps it from being registered as a submodule.
        hollow = copy.copy(stacked)
        hollow._parameters = {}
        self.activation = [hollow._apply_gate if stacked.has_gate else hollow.act_fn]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            first, second = (self.get_submodule(f"{index}.{name}") for name in self.names)
            tokens, slots = torch.where(top_k_index == index)
            y = second(self.activation[0](first(hidden_states[tokens])))
            result.index_add_(0, tokens, (y * top_k_weights[tokens, slots, None]).to(result.dtype))
        return result


def is_stacked(module: Any) -> bool:
    """Whether the module follows transformers' interface for experts, with no other tensors."""
    if not all(
        hasattr(module, a) for a in ("has_gate", "has_bias", "is_transposed", "num_experts")
    ):
        return False
    expected = {name + end for name in _names(module) for end in ("", "_bias" * module.has_bias)}
    return {name for name, _ in module.named_parameters()} == expected and not [*module.buffers()]


def unstacked(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map each stacked module to an `Experts` that shares its memory.

    A module is left out if the two give different outputs on a random input.
    """
    found = {module: Experts(module) for module in model.modules() if is_stacked(module)}
    return {
        stacked: experts for stacked, experts in found.items() if _same_outputs(stacked, experts)
    }


def settle(model: nn.Module, stand_ins: Mapping[nn.Module, nn.Module]) -> tuple[str, ...]:
    """After calibration, put back each stacked module in which no layer was quantized.

    Returns the names of the `Experts` modules that stay in the model.
    """
    used = {m for m in stand_ins.values() if any(isinstance(c, QuantLayer) for c in m.modules())}
    swap_layers(model, {new: old for old, new in stand_ins.items() if new not in used})
    for parameter in (parameter for experts in used for parameter in experts.parameters()):
        if not source_of(parameter):  # a view would keep the whole stack alive
            parameter.data = parameter.data.clone()
    return tuple(name for name, module in model.named_modules() if module in used)


def _names(stacked: Any) -> tuple[str, str]:
    return "gate_up_proj" if stacked.has_gate else "up_proj", "down_proj"


def _linear(stacked: Any, name: str, index: int) -> nn.Linear:
    weight = _part(getattr(stacked, name), index, stacked.is_transposed)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    if stacked.has_bias:
        bias = getattr(stacked, f"{name}_bias")
        with resident([bias]):
            layer.bias = nn.Parameter(bias.detach()[index])
    return layer


def _part(stack: Tensor, index: int, transposed: bool) -> nn.Parameter:
    def oriented(weight: Tensor) -> Tensor:
        return weight.T if transposed else weight

    part = nn.Parameter(oriented(stack.detach()[index]))
    if read := source_of(stack):
        page_out(part, lambda rows: oriented(read(index))[rows])
    return part


def _same_outputs(stacked: nn.Module, experts: Experts) -> bool:
    weight: Any = experts.get_submodule(f"0.{experts.names[0]}").weight
    generator, count = torch.Generator().manual_seed(0), experts.num_experts
    x = torch.randn(count, weight.shape[1], generator=generator).to(weight.device, weight.dtype)
    chosen = torch.arange(count, device=x.device)
    routes = torch.stack([chosen, chosen.roll(1)], dim=1)
    shares = torch.rand(count, 2, generator=generator).to(x)
    with torch.no_grad():
        expected, found = (module(x, routes, shares).float() for module in (stacked, experts))
    return bool(
        (found - expected).norm() <= max(1e-4, 4 * torch.finfo(x.dtype).eps) * expected.norm()
    )
