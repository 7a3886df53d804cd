"""The table of kernels: which formats each one multiplies, and on which devices."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.errors import warn
from ptq.kernels import devices, matmul
from ptq.kernels.block_scaled import block_linear
from ptq.kernels.decoding import as_weight, vector_kernels
from ptq.kernels.matmul import MOST_INT8_TERMS, Operand
from ptq.numerics.quantizer import InputTransform

SCALED_MM, INT_MM, FLOAT = "scaled_mm", "int_mm", "float"
BLOCK_MM = "block_mm"
TRITON_INPUT, TRITON_CONV = "triton_input", "triton_conv"
TRITON_INT4, TRITON_BLOCKS = "triton_int4", "triton_blocks"
FEW_ROWS = 4
"""Up to this many rows, a CPU is quicker to decode the weights as it multiplies."""


class Requirements(NamedTuple):
    """What a layer's matmul requires of a kernel. `inputs` and `weights` are format names."""

    inputs: str
    weights: str
    terms: int
    """How many products are summed into each output."""
    obstacle: str = ""
    """Why the layer cannot run as one matmul of codes. Empty if it can."""
    convolves: bool = False
    group_size: int = 0
    """Of the weight's scales, or 0 if it has no groups."""


class Kernel(NamedTuple):
    function: Callable[..., Any]
    formats: Mapping[str, Collection[tuple[str, str]]]
    """By a regex of architectures, the (input, weight) format pairs that the kernel takes."""
    most_terms: float = float("inf")
    triton_for: Callable[[Requirements], bool] | None = None
    """For a Triton kernel, which is opt-in: whether it computes a layer with these needs."""

    def takes(self, arch: str, inputs: str, weights: str) -> bool:
        rows = self.formats.items()
        return any(
            re.fullmatch(archs, arch) and (inputs, weights) in pairs for archs, pairs in rows
        )


def _pairs(*formats: str) -> set[tuple[str, str]]:
    return set(product(formats, formats))


def _triton(name: str) -> Callable[..., Any]:
    def launch(*arguments: Any) -> Any:
        from ptq.kernels import triton_calls  # Triton is optional

        return getattr(triton_calls, name)(*arguments)

    return launch


_GPUS, _FP8_GPUS = (
    r"sm([89]\d|\d{3})|gfx(90a|942|950|120[01])",
    r"sm(89|9\d|\d{3})|gfx(942|950|120[01])",
)
_FP8 = {
    "gfx942": _pairs("e4m3fnuz", "e5m2fnuz", "e4m3fn"),  # the last through a conversion
    "gfx950|gfx120[01]": _pairs("e4m3fn", "e5m2"),
    r"sm(89|9\d|\d{3})": _pairs("e4m3fn", "e5m2") - {("e5m2", "e5m2")},
}
KERNELS = {
    SCALED_MM: Kernel(matmul.scaled_linear, _FP8),
    INT_MM: Kernel(matmul.int_linear, {f"{_GPUS}|cpu-vnni": _pairs("int8")}, MOST_INT8_TERMS),
    BLOCK_MM: Kernel(  # its formats are the names in `BLOCK_FORMATS`
        block_linear,
        {
            "sm90": _pairs("fp8-block"),
            r"sm\d{3}": _pairs("mxfp8") | _pairs("nvfp4"),
            "sm10[03]|gfx950": _pairs("mxfp8") | _pairs("mxfp4"),
        },
    ),
    TRITON_INPUT: Kernel(  # it only makes the codes, for one of the other kernels
        _triton("encode"), _FP8 | {_GPUS: _pairs("int8")}, triton_for=lambda needs: False
    ),
    TRITON_CONV: Kernel(
        _triton("convolve"),
        _FP8 | {_GPUS: _pairs("int8")},
        MOST_INT8_TERMS,
        triton_for=lambda needs: needs.convolves and not needs.obstacle,
    ),
    TRITON_INT4: Kernel(
        _triton("int4_linear"),
        {_GPUS: {("none", "int4")}},
        triton_for=lambda needs: not needs.convolves and needs.group_size % 16 == 0,
    ),
    TRITON_BLOCKS: Kernel(  # where the GPU has no block_mm
        _triton("block_linear"),
        {
            _FP8_GPUS: _pairs("fp8-block") | _pairs("mxfp8"),
            _GPUS: _pairs("mxfp4") | _pairs("nvfp4"),
        },
        triton_for=lambda needs: True,
    ),
    FLOAT: Kernel(matmul.float_linear, {}),  # for whatever no other kernel takes
}
BLOCK_FORMATS: dict[tuple[str, int | None, str, int], str] = {
    ("e2m1", 16, "e4m3fn", 1): "nvfp4",
    ("e2m1", 32, "e8m0", 1): "mxfp4",
    ("e4m3fn", 32, "e8m0", 1): "mxfp8",
    ("e4m3fn", 128, "float32", 128): "fp8-block",
}
"""By the format, group size and scale format of both operands, and the weight's `group_rows`."""
_RECIPES = {"e4m3fnuz": "fp8-mi300", "e4m3fn": "fp8-h100", "int8": "int8"}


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
    elif (vector := vector_kernels(x.codes)) and is_few_rows(x.codes):
        whole, scale = as_weight(*weight), x.scale.contiguous()
        if whole and vector.reads(whole):
            bias = None if bias is None else bias.detach().float().contiguous()
            return vector.FewRows.of(InputTransform(), scale, None, whole)(x.codes, bias).to(
                out_dtype
            )
    return KERNELS[kernel].function(x, weight, bias, out_dtype, fast_accum)


def launch(kernel: str, *arguments: Any) -> Any:
    """Call one of the Triton kernels whose arguments are not those of `linear`."""
    return KERNELS[kernel].function(*arguments)


def is_few_rows(x: Tensor) -> bool:
    return 0 < x.numel() <= FEW_ROWS * x.shape[-1]


def choose(device: torch.device, needs: Requirements) -> Choice:
    """The kernel for a product on this device, and the reason, to show to a user."""
    arch = devices.architecture(device)
    kernel, reason = _choose(arch, needs, devices.wants_triton())
    if encodes_in_triton(device, needs.inputs, needs.weights) and kernel != FLOAT:
        reason += "; Triton quantizes inputs with a static scale or one for each token"
    if arch.startswith("cpu") and (not needs.obstacle or needs[:2] == ("none", "int4")):
        few = f"up to {FEW_ROWS} rows take ptq's vector kernel"
        reason += (
            f"; {few}" if devices.has_vector_kernel() else "; no vector kernel, as numba is off"
        )
    return Choice(kernel, reason)


@torch.compiler.assume_constant_result
def kernel_for(device: torch.device, *needs: Any) -> str:
    """The name of the kernel that `choose` picks for the fields of `Requirements`, in a forward.

    It warns once if a GPU has no native matmul for these formats.
    """
    return _announced(devices.architecture(device), Requirements(*needs), devices.wants_triton())


@torch.compiler.assume_constant_result
def encodes_in_triton(device: torch.device, inputs: str, weights: str) -> bool:
    arch = devices.architecture(device)
    return devices.wants_triton() and KERNELS[TRITON_INPUT].takes(arch, inputs, weights)


@cache
def _announced(arch: str, needs: Requirements, with_triton: bool) -> str:
    """The chosen kernel's name, with a warning if a GPU has no native matmul for the formats."""
    kernel, reason = _choose(arch, needs, with_triton)
    if not arch.startswith("cpu") and kernel == _for_formats(arch, *needs[:2]) == FLOAT:
        _warn_once(reason)
    return kernel


@cache
def _warn_once(reason: str) -> None:
    warn(f"QOp is exact here, but no faster than float: {reason}")


def _choose(arch: str, needs: Requirements, with_triton: bool) -> Choice:
    formats, device = (needs.inputs, needs.weights), "this CPU" if arch.startswith("cpu") else arch
    kernel, both = _for_formats(arch, *formats), " x ".join(dict.fromkeys(formats))
    for name, row in KERNELS.items() if with_triton and kernel != BLOCK_MM else ():
        fits = row.takes(arch, *formats) and needs.terms <= row.most_terms
        if fits and row.triton_for and row.triton_for(needs):
            return Choice(name, f"PTQ_TRITON=1, and Triton multiplies {both} on {device}")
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
    """The first of torch's kernels that takes these formats."""
    rows = ((name, kernel) for name, kernel in KERNELS.items() if kernel.triton_for is None)
    return next((name for name, kernel in rows if kernel.takes(arch, inputs, weights)), FLOAT)
