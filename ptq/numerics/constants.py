"""Small tables that stay on their device. A copy to it in each call would make the host wait."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def constant(values: Sequence[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_tensor(values, dtype=dtype)`, which the caller must not change."""
    return kept(_tensor, tuple(values), like, dtype)


def kept(
    make: Callable[..., Tensor], key: Hashable, like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """`make(key, dtype, device)` for the device of `like`, made only once unless it is traced."""
    traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
    if traced or type(like) not in (Tensor, nn.Parameter):
        return make(key, dtype or like.dtype, like.device)
    return _once(make, key, dtype or like.dtype, like.device)


@cache
def _once(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with torch.inference_mode(False):  # or it could not take part in a backward pass later
        return make(*arguments)


def _tensor(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
