"""The discrete choices that a model makes, such as a token's experts, and ties among them.

Where two scores nearly tie, rounding decides between them, and all that follows may then differ
widely. To compare two runs of such a model, the second takes the first's choice wherever that is
as good as its own, by its own scores. Any other difference in the choices stays, and shows.
"""

from collections import deque
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.max, Tensor.max, torch.argmax, Tensor.argmax)
_THRESHOLDS = {
    getattr(owner, form.format(name))
    for name in ("gt", "ge", "lt", "le")
    for owner, form in ((torch, "{}"), (Tensor, "{}"), (Tensor, "__{}__"))
}
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys(TOP_K, ("input", "k", "dim", "largest")),
    **dict.fromkeys(_MAXIMA, ("input", "dim")),
    **dict.fromkeys(_THRESHOLDS, ("input", "other")),
}


class Choices(TorchFunctionMode):
    """Lets `choose(scores, own)` replace each choice that one of these `functions` makes.

    `own` is the indices of the largest scores along the last axis. For a threshold it is the
    booleans, and the scores are the distances from that threshold.
    """

    def __init__(
        self, choose: Callable[[Tensor, Tensor], Tensor], functions: Container[Any] = _PARAMETERS
    ) -> None:
        super().__init__()
        self.choose, self.functions = choose, functions

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sort, Tensor.sort):  # equal values keep their order, as they do in ONNX
            given: Any = dict(zip(("input", "dim", "descending"), args, strict=False))
            return torch.sort(**given | (kwargs or {}) | {"stable": True})
        result = func(*args, **(kwargs or {}))
        if func not in self.functions:
            return result
        given = dict(zip(_PARAMETERS[func], args, strict=False)) | (kwargs or {})
        scores, axis = given["input"], given.get("dim", -1 if func in TOP_K else None)
        if not (scores.is_floating_point() and scores.dim() > 1 and scores.numel()):
            return result
        if func in _THRESHOLDS:  # a test of the sign belongs to an activation, which does not jump
            limit = given["other"]
            is_threshold = isinstance(limit, int | float) and limit != 0
            return self.choose(scores - limit, result) if is_threshold else result
        on_last_axis = isinstance(axis, int) and axis in (-1, scores.dim() - 1)
        if not (on_last_axis and given.get("largest", True)):
            return result
        own = result if isinstance(result, Tensor) else result.indices
        indices = self.choose(scores, own.reshape(*scores.shape[:-1], -1))
        values, indices = (t.reshape(own.shape) for t in (scores.gather(-1, indices), indices))
        return indices if own is result else type(result)((values, indices))


def largest(scores: Tensor) -> Tensor:
    """The largest finite magnitude in each row."""
    return scores.nan_to_num(0, 0, 0).abs().amax(dim=-1, keepdim=True)


def ties(scores: Tensor, own: Tensor, other: Tensor, slack: Tensor) -> Tensor:
    """Where the `other` choice scores as well as `own`, within each row's `slack`."""
    if own.dtype == torch.bool:
        return scores.abs() <= slack
    best, found = (scores.gather(-1, indices).sort().values for indices in (own, other))
    return ((found == best) | ((found - best).abs() <= slack)).all(dim=-1, keepdim=True)


class RecordedChoices:
    """The choices of one run, for a second run to follow."""

    def __init__(self) -> None:
        self.made = deque[Tensor]()

    def recording(self) -> Choices:
        def record(scores: Tensor, own: Tensor) -> Tensor:
            self.made.append(own.clone())
            return own

        return Choices(record)

    def followed(self, share: float) -> Choices:
        """Scores tie within this share of the largest in their row, or in an average row."""

        def follow(scores: Tensor, own: Tensor) -> Tensor:
            other = self.made.popleft().to(own.device) if self.made else own
            if (other.shape, other.dtype) != (own.shape, own.dtype):
                return own  # the two runs have taken different paths
            other = other if own.dtype == torch.bool else other.clamp(max=scores.shape[-1] - 1)
            size = largest(scores)  # a row of logits may be near zero, but its rounding is not
            return other.where(ties(scores, own, other, share * size.maximum(size.mean())), own)

        return Choices(follow)
