"""What the device at hand is, and what it can run."""

import os
import platform
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ptq.errors import PtqError

# One thread of `vector.py` outruns a few of torch's, which make several passes over the data.
_MOST_THREADS_TO_BEAT = 4

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@cache
def _architecture(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu-vnni" if _has_exact_int8() else "cpu"
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm{properties.major}{properties.minor}"


@constant_when_compiled
def architecture(device: torch.device) -> str:
    """`sm90`, `gfx942` and the like for a GPU, `cpu` or `cpu-vnni`, or else the device's type."""
    return _architecture(device)


def _has_exact_int8() -> bool:
    """Whether `torch._int_mm` is fast and exact on this CPU.

    That takes VNNI instructions. Without them it is a slow loop, or it saturates at 16 bits.
    """
    cpu: Any = torch.cpu
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu._is_vnni_supported()
    if not (wide and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    # oneDNN can be configured to ignore VNNI, so try a product that would saturate without it.
    codes = torch.full((64, 64), 127, dtype=torch.int8, device="cpu")
    return bool((torch._int_mm(codes, codes.T) == 64 * 127**2).all())


def reads_only_fnuz(device: torch.device) -> bool:
    """Whether the device's FP8 matmul takes only the fnuz formats, as MI300's does."""
    return architecture(device) == "gfx942"


@cache
def has_vector_kernel() -> bool:
    """Whether this process can run the numba kernels in `vector.py`.

    numba has to be installed, and not turned off by PTQ_NUMBA=0. On x86 they need AVX2.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    is_fit = not is_x86 or torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    return is_fit and os.environ.get("PTQ_NUMBA") != "0" and find_spec("numba") is not None


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor that is not being compiled or traced."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return not traced and x.is_cpu and type(x) is Tensor


def suits_vector_kernels(x: Tensor) -> bool:
    return is_eager_cpu(x) and not x.requires_grad and has_vector_kernel()


def suits_one_pass_kernels(x: Tensor) -> bool:
    """Like `suits_vector_kernels`, for those that only round or decode, on one thread."""
    return suits_vector_kernels(x) and torch.get_num_threads() <= _MOST_THREADS_TO_BEAT


def wants_triton() -> bool:
    """Whether the user has opted in to the Triton kernels, with PTQ_TRITON=1."""
    if (wanted := os.environ.get("PTQ_TRITON") == "1") and not find_spec("triton"):
        raise PtqError("PTQ_TRITON=1 needs Triton, which comes with the extra .[triton]")
    return wanted
