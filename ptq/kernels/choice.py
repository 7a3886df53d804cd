"""Which kernel multiplies two kinds of code on a device, and why."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from ptq.errors import warn
from ptq.formats import FORMATS

SCALED_MM, INT_MM, FLOAT = "scaled_mm", "int_mm", "float"
FEW_ROWS = 4
"""Up to this many rows, a CPU is quicker to decode the weights as it multiplies."""

_MOST_INT32_TERMS = 2**31 // 128**2 - 1


class Path(NamedTuple):
    kernel: str
    reason: str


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


@torch.compiler.assume_constant_result
def architecture(device: torch.device) -> str:
    """`sm90`, `gfx942` and the like for a GPU, `cpu` or `cpu-vnni`, or else the device's type."""
    return _architecture(device)


def _has_exact_int8() -> bool:
    """Without VNNI, `_int_mm` on a CPU is a slow loop, or else it saturates at 16 bits."""
    cpu: Any = torch.cpu
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu._is_vnni_supported()
    if not (wide and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    # oneDNN can be told to use less than the processor has.
    codes = torch.full((64, 64), 127, dtype=torch.int8, device="cpu")
    return bool((torch._int_mm(codes, codes.T) == 64 * 127**2).all())


def reads_only_fnuz(device: torch.device) -> bool:
    return architecture(device) == "gfx942"


def has_vector_kernel() -> bool:
    """A process that was forked after the kernel started its threads has lost them."""
    return _numba_process() == os.getpid()


@cache
def _numba_process() -> int | None:
    return os.getpid() if os.environ.get("PTQ_NUMBA") != "0" and find_spec("numba") else None


@torch.compiler.assume_constant_result
def kernel_for(device: torch.device, inputs: str, weights: str, terms: int, obstacle: str) -> str:
    """`path_for`'s kernel, for a call that is about to be made."""
    return _announced(architecture(device), inputs, weights, terms, obstacle)


@cache
def _announced(arch: str, inputs: str, weights: str, terms: int, obstacle: str) -> str:
    if not arch.startswith("cpu") and _for_formats(arch, inputs, weights).kernel == FLOAT:
        _warn_once(_for_formats(arch, inputs, weights).reason)
    return _path(arch, inputs, weights, terms, obstacle).kernel


@cache
def _warn_once(reason: str) -> None:
    warn(f"QOp is exact here, but no faster than float: {reason}")


def path_for(device: torch.device, inputs: str, weights: str, terms: int, obstacle: str) -> Path:
    """For two formats, and sums of `terms` products. `obstacle` says why no matmul will do."""
    arch = architecture(device)
    kernel, reason = _path(arch, inputs, weights, terms, obstacle)
    if arch.startswith("cpu") and not obstacle:
        few = f"up to {FEW_ROWS} rows take ptq's vector kernel"
        reason += f"; {few}" if has_vector_kernel() else "; no vector kernel, as numba is off"
    return Path(kernel, reason)


def _path(arch: str, inputs: str, weights: str, terms: int, obstacle: str) -> Path:
    path = _for_formats(arch, inputs, weights)
    if path.kernel != FLOAT and obstacle:
        return Path(FLOAT, obstacle)
    if path.kernel == INT_MM and terms > _MOST_INT32_TERMS:
        return Path(FLOAT, "its sums could overflow 32 bits")
    return path


def _for_formats(arch: str, inputs: str, weights: str) -> Path:
    formats, name = {inputs, weights}, "this CPU" if arch.startswith("cpu") else arch
    native = _native_formats(arch)
    both = inputs if inputs == weights else f"{inputs} x {weights}"
    if formats == {"int8"} and "int8" in native:
        return Path(INT_MM, f"{name} multiplies int8 natively")
    if "int8" not in formats:
        if formats <= native and not (arch.startswith("sm") and formats == {"e5m2"}):
            return Path(SCALED_MM, f"{name} multiplies {both} natively")
        if "e4m3fnuz" in native and formats <= native | {"e4m3fn"}:
            return Path(SCALED_MM, f"{name} reads e4m3fn exactly as e4m3fnuz, at twice the scale")
    recipes = {"e4m3fnuz": "fp8-mi300", "e4m3fn": "fp8-h100", "int8": "int8"}
    advice = next(
        (f" (the recipe {r} runs natively)" for f, r in recipes.items() if f in native), ""
    )
    return Path(FLOAT, f"{name} has no matmul for {both}{advice}")


def _native_formats(arch: str) -> set[str]:
    generation = int(arch[2:]) if arch.startswith("sm") else 0
    if arch == "gfx942":
        return {name for name in FORMATS if name.endswith("fnuz")} | {"int8"}
    if generation >= 89 or arch in ("gfx950", "gfx1200", "gfx1201"):
        return {"e4m3fn", "e5m2", "int8"}
    return {"int8"} if generation >= 80 or arch in ("gfx90a", "cpu-vnni") else set()
