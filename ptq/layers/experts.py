"""Mixture-of-experts weights, which transformers stacks into 3-D tensors, as linear layers.

There are two kinds of stacked module. Most take the tokens, each token's chosen experts, and the
weights of those. A *presorted* one, such as Llama 4's, takes a single tensor: a copy of all tokens
for each expert, already weighted, with zeros where a token was not routed to that expert.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.execution.paging import resident
from ptq.layers.slices import linear_from


class Routes(NamedTuple):
    """Which tokens go to which expert, in one call of a module of experts."""

    inputs: Tensor
    """[tokens, channels], or [experts, tokens, channels] if they are presorted."""
    chosen: Tensor
    """[experts, tokens], true where the expert gets the token."""
    shares: Tensor | None
    """[experts, tokens], the weights of the experts' outputs. None if the inputs are presorted."""

    def input_of(self, index: int) -> Tensor:
        """A row for every token. Only the chosen rows are meant for this expert."""
        return self.inputs[index] if self.shares is None else self.inputs

    def all_tokens(self, index: int) -> Tensor:
        """The expert's input if every token were routed to it.

        A presorted token that went elsewhere has the weight that it got from its first choice.
        """
        if self.shares is not None:
            return self.inputs
        first = self.inputs.abs().amax(dim=2).argmax(dim=0)
        tokens = torch.arange(len(first), device=first.device)
        return self.inputs[first.where(~self.chosen[index], index), tokens]


def tokens_by_expert(chosen: Tensor) -> dict[int, Tensor]:
    """The tokens of each expert that has any. The host waits twice, however many there are."""
    tokens = chosen.nonzero()[:, 1].split(chosen.sum(dim=1).tolist())
    return {index: own for index, own in enumerate(tokens) if len(own)}


class Experts(nn.Module):
    """Replaces a module of stacked experts with two linear layers for each expert.

    Its forward takes the stacked module's arguments. Expert i is the child named `i`, and holds the
    layers in `names`. `transposed` says that the stacks were [experts, in, out].
    """

    names: tuple[str, ...]
    presorted = transposed = False
    takes_any_token = True
    """Whether one expert's input would also make sense to another."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.num_experts, self.names = stacked.num_experts, _names(stacked)
        self.presorted = _is_presorted(stacked)
        self.transposed = self.presorted or stacked.is_transposed
        for index in range(self.num_experts):
            layers = {name: _linear(stacked, name, index, self.transposed) for name in self.names}
            self.add_module(str(index), nn.ModuleDict(layers))
        self.activation = [_activation(stacked)]  # the list keeps it from becoming a submodule
        self.width: int = layers["down_proj"].out_features
        """Of an expert's output."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return is_stacked(module)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        routes = self.routes(hidden_states, top_k_index, top_k_weights)
        result = routes.inputs.new_zeros(*routes.inputs.shape[:-1], self.width)
        for index, tokens in tokens_by_expert(routes.chosen).items():
            y = self.expert(index, routes.input_of(index)[tokens])
            if routes.shares is None:
                result[index, tokens] = y.to(result.dtype)
            else:
                y = y * routes.shares[index, tokens, None]
                result.index_add_(0, tokens, y.to(result.dtype))
        return result.reshape(*hidden_states.shape[:-1], self.width)

    @staticmethod
    def arguments(
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """The arguments of a call in order, whether they were passed by position or by name."""
        return tuple(x for x in (hidden_states, top_k_index, top_k_weights) if x is not None)

    def routes(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Routes:
        """Read the routing from the arguments of `forward`."""
        if top_k_index is None or top_k_weights is None:
            inputs = hidden_states.reshape(self.num_experts, -1, hidden_states.shape[-1])
            return Routes(inputs, inputs.abs().amax(dim=2) != 0, None)
        experts = torch.arange(self.num_experts, device=top_k_index.device)
        slots = (top_k_index == experts[:, None, None]).to(top_k_weights.dtype)
        return Routes(hidden_states, slots.sum(dim=2) > 0, (slots * top_k_weights).sum(dim=2))

    def expert(self, index: int, x: Tensor) -> Tensor:
        """One expert's output for the rows `x`."""
        first, second = (self.get_submodule(f"{index}.{name}") for name in self.names)
        y: Tensor = second(self.activation[0](first(x)))
        return y

    def example_arguments(self, x: Tensor, generator: torch.Generator) -> list[Any]:
        """Arguments of the stacked module that give each expert one of the rows `x`."""
        if self.presorted:  # and a row of zeros, for a token that went elsewhere
            return [torch.stack([x, torch.zeros_like(x)], dim=1).flatten(0, 1)]
        chosen = torch.arange(self.num_experts, device=x.device)
        shares = torch.rand(self.num_experts, 2, generator=generator).to(x)
        return [x, torch.stack([chosen, chosen.roll(1)], dim=1), shares]


def is_stacked(module: Any) -> bool:
    """Whether the module is one of the two kinds of stacked experts, with no other tensors."""
    interface = ("has_gate", "has_bias", "is_transposed", "num_experts")
    if not (all(hasattr(module, name) for name in interface) or _is_presorted(module)):
        return False
    expected = {name + end for name in _names(module) for end in ("", "_bias" * _has_bias(module))}
    return {name for name, _ in module.named_parameters()} == expected and not [*module.buffers()]


def experts_in(model: nn.Module) -> dict[str, Experts]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Experts)}


class ExpertPlace(NamedTuple):
    """Where a layer stands in a mixture of experts."""

    stack: str
    """The name of the `Experts` module."""
    index: int  # type: ignore[assignment]  # hides tuple.index
    """Which of its experts the layer belongs to."""
    projection: str
    """The layer's name within the expert, such as down_proj."""


def expert_places(model: nn.Module) -> dict[str, ExpertPlace]:
    """The place of each layer of each `Experts` module, by the layer's name."""
    return {
        f"{stack}.{index}.{projection}".lstrip("."): ExpertPlace(stack, index, projection)
        for stack, experts in experts_in(model).items()
        for index in range(experts.num_experts)
        for projection in experts.names
    }


def _is_presorted(module: Any) -> bool:
    up, down = (module._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    if up is None or down is None or down.dim() != 3 or not hasattr(module, "act_fn"):
        return False
    count, inner, channels = down.shape
    return (
        up.shape == (count, channels, 2 * inner)
        and getattr(module, "num_experts", None) == count
        and len(inspect.signature(type(module).forward).parameters) == 2  # self and the tokens
    )


def _names(stacked: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(stacked, "has_gate", True) else "up_proj", "down_proj"


def _has_bias(stacked: Any) -> bool:
    return bool(getattr(stacked, "has_bias", False))


def _activation(stacked: Any) -> Any:
    """The function between an expert's two layers."""
    if _is_presorted(stacked):
        return partial(_gated, stacked.act_fn)
    # Borrow it from a copy with no parameters, so that the stacked weights can be freed.
    hollow = copy.copy(stacked)
    hollow._parameters = {}
    # Not the bound method itself, which pickle looks up by a name that the class may not have.
    return partial(hollow._apply_gate.__func__, hollow) if stacked.has_gate else hollow.act_fn


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return up * activation(gate)


def _linear(stacked: Any, name: str, index: int, transposed: bool) -> nn.Linear:
    biases = [getattr(stacked, f"{name}_bias")] if _has_bias(stacked) else []
    with resident(biases):
        bias = biases[0][index] if biases else None
    return linear_from(getattr(stacked, name), index, transposed, bias)


def same_outputs(stacked: nn.Module, experts: Experts) -> bool:
    """Whether the two agree on random rows that reach every expert."""
    weight: Any = experts.get_submodule(f"0.{experts.names[0]}").weight
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(experts.num_experts, weight.shape[1], generator=generator)
    arguments = experts.example_arguments(x := x.to(weight.device, weight.dtype), generator)
    expected, found = (module(*arguments).float() for module in (stacked, experts))
    return bool(
        (found - expected).norm() <= max(1e-4, 4 * torch.finfo(x.dtype).eps) * expected.norm()
    )
