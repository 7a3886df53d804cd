"""Handing the two matmuls of a module's attention to a function of our own, while the module runs.

A module either calls `scaled_dot_product_attention`, as transformers and diffusers do by default,
or spells attention out: a batched matmul, a softmax, and another batched matmul.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ptq.errors import warn

QK, PV = "qk", "pv"
"""Queries times transposed keys, and probabilities times values. Each letter names an operand."""
Multiply = Callable[[str, Tensor, Tensor], Tensor]
"""Takes `QK` or `PV` and that matmul's operands, and returns their product."""

SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
_ADDED_MATMULS = (torch.baddbmm, Tensor.baddbmm)


def redirected(module: nn.Module, multiply: Multiply, spelled_out: bool) -> Callable[..., Any]:
    """The module's forward, with `multiply` for attention's matmuls. It can be copied and pickled.

    This is no pair of hooks, because those would leave the mode on after a KeyboardInterrupt.
    """
    forward: Any = partial(_run, module.forward, multiply, spelled_out, type(module).__name__)
    forward.__wrapped__ = module.forward  # for its signature
    return forward


def _run(
    forward: Any, multiply: Multiply, spelled_out: bool, title: str, /, *a: Any, **kw: Any
) -> Any:
    with _Redirection(multiply, spelled_out) as mode:
        result = forward(*a, **kw)
    if not mode.has_attended:
        warn(
            f"{title} did not compute attention as it did when it was quantized, so any attention "
            "in it ran in float. Keep the model's implementation of attention as it was."
        )
    return result


class _Redirection(TorchFunctionMode):
    def __init__(self, multiply: Multiply, spelled_out: bool) -> None:
        super().__init__()
        self.multiply, self.spelled_out = multiply, spelled_out
        self.has_attended, self.next = False, QK

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.has_attended = True
            return attend(self.multiply, *args, **kwargs)
        if not (self.spelled_out and (operands := batched_operands(func, args, kwargs))):
            return func(*args, **kwargs)
        product = self.multiply(self.next, *operands).to(_result_dtype(operands[0]))
        self.has_attended, self.next = True, PV if self.next == QK else QK
        if func not in _ADDED_MATMULS:
            return product
        product, beta = product * kwargs.get("alpha", 1), kwargs.get("beta", 1)
        return product + beta * args[0] if beta else product


def batched_operands(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """The operands, if this call of a torch function multiplies two batches of matrices."""
    if func in _MATMULS and not kwargs:
        a, b = args
    elif func in _ADDED_MATMULS and args and "out" not in kwargs:
        given = dict(zip(("input", "batch1", "batch2"), args, strict=False)) | kwargs
        a, b = given["batch1"], given["batch2"]
    else:
        return None
    return (a, b) if min(a.dim(), b.dim()) >= 3 else None


def attend(
    multiply: Multiply,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, with `multiply` for its matmuls and float32 between them."""
    if enable_gqa:
        key, value = (for_each_head(x, query.shape[-3]) for x in (key, value))
    scores = multiply(QK, query, key.transpose(-2, -1)).float()
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    allowed = attn_mask
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, allowed = scores + attn_mask.float(), attn_mask.float() > -math.inf
    if is_causal:
        rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
        earlier = columns <= rows[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    if allowed is None:
        probabilities = scores.softmax(dim=-1)
    else:  # a query that may see no key gets zeros, as from torch
        scores = torch.where(allowed, scores, torch.finfo(torch.float32).min)
        probabilities = torch.where(allowed, scores.softmax(dim=-1), 0.0)
    if dropout_p:
        probabilities = F.dropout(probabilities, dropout_p)
    return multiply(PV, probabilities, value).to(_result_dtype(query))


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, repeated for each of the queries' heads."""
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)


def _result_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
