"""Keeping the caller's settings for fast arithmetic away from ptq's own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def without_autocast() -> Iterator[None]:
    """Under autocast, a Hessian or a proof would be computed in half precision."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and similar shortcuts, so that float32 operators use all 24 bits.

    By default, NVIDIA GPUs run float32 convolutions in TF32, which keeps only 11.
    """
    flags: Any = torch.backends
    backends = [flags.cuda.matmul, flags.cudnn.conv, flags.mkldnn.matmul, flags.mkldnn.conv]
    saved = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, saved, strict=True):
            backend.fp32_precision = precision
