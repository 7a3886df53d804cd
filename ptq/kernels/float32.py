"""Plain float32 matmuls. On AMD CPUs with AVX-512, oneDNN does them twice as fast as MKL."""

import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS = 16


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, for two matrices."""
    return _onednn(a, b) if _suits_onednn(a, b) else a @ b.T


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b.mT` to `total`. Each is a batch of matrices."""
    if len(total) == 1 and _suits_onednn(a[0], b[0]):
        total += _onednn(a[0], b[0])
    else:
        total.baddbmm_(a, b.mT)


def quick_linears() -> AbstractContextManager[Any]:
    """While this is open, `F.linear` takes the same kernel as `product`."""
    return _QuickLinears() if _is_wide_amd() else nullcontext()


class _QuickLinears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or not _suits_onednn(*args[:2]):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], next(iter(args[2:]), None)
        y = _Product.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (of_x, of_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if of_x else None,
            product(gradient.T, x.T) if of_weight else None,
        )


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not (_is_wide_amd() and torch.backends.mkldnn.enabled) or torch.is_autocast_enabled("cpu"):
        return False
    plain = (type(t) in (Tensor, nn.Parameter) and t.is_cpu and not t.is_sparse for t in (a, b))
    if not (all(plain) and a.dtype == b.dtype == torch.float32 and a.dim() >= b.dim() == 2):
        return False
    return a.shape[-1] == b.shape[1] and min(*b.shape, a.shape[:-1].numel()) >= _FEWEST_ROWS


@cache
def _is_wide_amd() -> bool:
    info = Path("/proc/cpuinfo")
    vendor = info.read_text() if info.is_file() else platform.processor()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AuthenticAMD" in vendor and is_wide and torch.backends.mkldnn.is_available()
