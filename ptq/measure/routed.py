"""Choosing the tokens on which experts are observed.

An expert's input is a selection of the tokens, so no mask fits it. Where the model's own call would
show it the wrong tokens, that call is hidden from the observer, and the expert is run once more on
the right ones. That run's output is thrown away, so the model computes what it always does.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ptq.execution.padding import real_tokens
from ptq.layers.experts import Experts, Routes, experts_in, tokens_by_expert
from ptq.measure.sequences import MasksOf, Sequences


class RoutedSequences(Sequences):
    """`Sequences` that also keeps padding out of the experts among `layers`.

    With `all_tokens`, each expert is observed on every real token, wherever that is routed.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[nn.Module], all_tokens: bool = False
    ) -> None:
        watched = set(layers := list(layers))
        self._owners = {
            layer: experts
            for experts in experts_in(model).values()
            for layer in watched.intersection(experts.modules())
        }
        self._all_tokens = all_tokens
        super().__init__(model, [*layers, *set(self._owners.values())])

    @contextmanager
    def followed(self) -> Iterator[MasksOf]:
        hidden = False

        def on_experts(experts: Experts, args: Any, kwargs: Any) -> None:
            nonlocal hidden
            masks = masks_of(experts, Experts.arguments(*args, **kwargs)[0])
            all_tokens = self._all_tokens and experts.takes_any_token
            if masks is not None and (masks or all_tokens):
                hidden = False
                _run_on_real_tokens(experts, experts.routes(*args, **kwargs), masks, all_tokens)
            hidden = masks is None or bool(masks) or all_tokens

        def own_masks(layer: nn.Module, x: Tensor) -> list[Tensor] | None:
            if layer not in self._owners:
                return masks_of(layer, x)
            return None if hidden else []

        with super().followed() as masks_of, ExitStack() as hooks:
            for experts in set(self._owners.values()):
                hooks.enter_context(experts.register_forward_pre_hook(on_experts, with_kwargs=True))
            yield own_masks


def _run_on_real_tokens(
    experts: Experts, routes: Routes, masks: list[Tensor], all_tokens: bool
) -> None:
    real = real_tokens(routes.chosen.shape[1], masks).to(routes.chosen.device)
    chosen = real.expand_as(routes.chosen) if all_tokens else real & routes.chosen
    for index, tokens in tokens_by_expert(chosen).items():
        rows = routes.all_tokens(index) if all_tokens else routes.input_of(index)
        experts.expert(index, rows[tokens])
