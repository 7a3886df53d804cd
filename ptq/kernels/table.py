"""The table of kernels: which formats each one multiplies, and on which devices."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.errors import warn
from ptq.kernels import devices, matmul
from ptq.kernels.block_scaled import block_linear
from ptq.kernels.decoding import is_eager_cpu
from ptq.kernels.matmul import Operand
from ptq.numerics.formats import NATIVE_FORMATS

SCALED_MM, INT_MM, FLOAT, VECTOR = "scaled_mm", "int_mm", "float", "vector"
BLOCK_MM = "block_mm"
MOST_INT8_TERMS = 2**31 // 128**2 - 1
"""The most int8 products that can be summed with no risk of overflowing int32."""
FEW_ROWS = 4
"""Up to this many rows, a CPU is quicker to decode the weights as it multiplies."""


class Kernel(NamedTuple):
    function: Callable[..., Tensor]
    formats: Mapping[str, Collection[tuple[str, str]]]
    """By a regex of architectures, the (input, weight) format pairs that the kernel takes."""
    most_terms: float = float("inf")


def _pairs(*formats: str) -> set[tuple[str, str]]:
    return set(product(formats, formats))


KERNELS = {
    SCALED_MM: Kernel(
        matmul.scaled_linear,
        {
            "gfx942": _pairs("e4m3fnuz", "e5m2fnuz", "e4m3fn"),  # the last through a conversion
            "gfx950|gfx120[01]": _pairs("e4m3fn", "e5m2"),
            r"sm(89|9\d|\d{3})": _pairs("e4m3fn", "e5m2") - {("e5m2", "e5m2")},
        },
    ),
    INT_MM: Kernel(
        matmul.int_linear,
        {r"sm([89]\d|\d{3})|gfx(90a|942|950|120[01])|cpu-vnni": _pairs("int8")},
        most_terms=MOST_INT8_TERMS,
    ),
    BLOCK_MM: Kernel(  # its formats are the names in `BLOCK_FORMATS`
        block_linear,
        {
            "sm90": _pairs("fp8-block"),
            r"sm\d{3}": _pairs("mxfp8") | _pairs("nvfp4"),
            "sm10[03]|gfx950": _pairs("mxfp8") | _pairs("mxfp4"),
        },
    ),
    FLOAT: Kernel(matmul.float_linear, {}),  # for whatever no other kernel takes
    VECTOR: Kernel(matmul.vector_linear, {}),  # on a CPU, for FEW_ROWS and _VECTOR_WEIGHTS
}
BLOCK_FORMATS: dict[tuple[str, int | None, str, int], str] = {
    ("e2m1", 16, "e4m3fn", 1): "nvfp4",
    ("e2m1", 32, "e8m0", 1): "mxfp4",
    ("e4m3fn", 32, "e8m0", 1): "mxfp8",
    ("e4m3fn", 128, "float32", 128): "fp8-block",
}
"""By the format, group size and scale format of both operands, and the weight's `group_rows`."""
_VECTOR_WEIGHTS = {fmt.dtype for fmt in NATIVE_FORMATS.values()}
_RECIPES = {"e4m3fnuz": "fp8-mi300", "e4m3fn": "fp8-h100", "int8": "int8"}


class Requirements(NamedTuple):
    """What a layer's matmul requires of a kernel. `inputs` and `weights` are format names."""

    inputs: str
    weights: str
    terms: int
    """How many products are summed into each output."""
    obstacle: str = ""
    """Why the layer cannot run as one matmul of codes. Empty if it can."""


class Choice(NamedTuple):
    kernel: str
    reason: str


def linear(
    kernel: str,
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    """Compute `(x.codes @ weight.codes.T) * (x.scale * weight.scale) + bias` with `kernel`.

    Empty operands take the float kernel instead, and a few rows on a CPU take the vector kernel.
    The weight's codes must hold no NaN and no negative zero: the kernels do not check for them.
    """
    if not (x.codes.numel() and weight.codes.numel()):
        kernel = FLOAT
    elif (
        is_eager_cpu(x.codes) and len(x.codes) <= FEW_ROWS and weight.codes.dtype in _VECTOR_WEIGHTS
    ):
        kernel = VECTOR if devices.has_vector_kernel() else kernel
    return KERNELS[kernel].function(x, weight, bias, out_dtype, fast_accum)


def choose(device: torch.device, needs: Requirements) -> Choice:
    """The kernel for a product on this device, and the reason, to show to a user."""
    arch = devices.architecture(device)
    kernel, reason = _choose(arch, needs)
    if arch.startswith("cpu") and not needs.obstacle:
        few = f"up to {FEW_ROWS} rows take ptq's vector kernel"
        reason += (
            f"; {few}" if devices.has_vector_kernel() else "; no vector kernel, as numba is off"
        )
    return Choice(kernel, reason)


@torch.compiler.assume_constant_result
def kernel_for(device: torch.device, inputs: str, weights: str, terms: int, obstacle: str) -> str:
    """The name of the kernel that `choose` picks, for use in a forward pass.

    It warns once if a GPU has no native matmul for these formats.
    """
    return _announced(devices.architecture(device), Requirements(inputs, weights, terms, obstacle))


@cache
def _announced(arch: str, needs: Requirements) -> str:
    """The chosen kernel's name, with a warning if a GPU has no native matmul for the formats."""
    kernel, reason = _choose(arch, needs)
    if not arch.startswith("cpu") and _for_formats(arch, needs.inputs, needs.weights) == FLOAT:
        _warn_once(reason)
    return kernel


@cache
def _warn_once(reason: str) -> None:
    warn(f"QOp is exact here, but no faster than float: {reason}")


def _choose(arch: str, needs: Requirements) -> Choice:
    formats, device = (needs.inputs, needs.weights), "this CPU" if arch.startswith("cpu") else arch
    kernel, both = _for_formats(arch, *formats), " x ".join(dict.fromkeys(formats))
    if kernel == FLOAT:
        if needs.inputs == "none":
            return Choice(FLOAT, "its inputs stay in float, so its weights are decoded")
        native = [recipe for f, recipe in _RECIPES.items() if _for_formats(arch, f, f) != FLOAT]
        advice = f" (the recipe {native[0]} runs natively)" if native else ""
        return Choice(FLOAT, f"{device} has no matmul for {both}{advice}")
    if needs.obstacle or needs.terms > KERNELS[kernel].most_terms:
        return Choice(FLOAT, needs.obstacle or "its sums could overflow 32 bits")
    if arch == "gfx942" and "e4m3fn" in formats:
        return Choice(kernel, f"{device} reads e4m3fn exactly as e4m3fnuz, at twice the scale")
    return Choice(kernel, f"{device} multiplies {both} natively")


def _for_formats(arch: str, inputs: str, weights: str) -> str:
    for name, kernel in KERNELS.items():
        for pattern, pairs in kernel.formats.items():
            if re.fullmatch(pattern, arch) and (inputs, weights) in pairs:
                return name
    return FLOAT
