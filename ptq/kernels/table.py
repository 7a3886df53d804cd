"""Which kernel a product takes: the table of kernels, and every rule for choosing from it."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import product
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ptq.errors import warn
from ptq.kernels import devices
from ptq.numerics.codes import AS_FLOAT16
from ptq.numerics.formats import MOST_INT8_TERMS
from ptq.numerics.quantized import Quantized
from ptq.numerics.schemes import Scheme

SCALED_MM, INT_MM, BLOCK_MM, FLOAT, VECTOR = "scaled_mm", "int_mm", "block_mm", "float", "vector"
TRITON_CONV, TRITON_INT4, TRITON_BLOCKS = "triton_conv", "triton_int4", "triton_blocks"
FEW_ROWS, FEW_ROWS_FOR_FLOAT = 4, 48
"""Up to this many rows, a CPU is quicker to decode the weights as it multiplies. The second holds
where the other choice is the float kernel, which decodes them all first."""
_VECTOR_WIDTH = 32  # the codes that the vector kernel reads at once: `simd.STEP`


class Requirements(NamedTuple):
    """What a layer's matmul requires of a kernel. `inputs` and `weights` are format names."""

    inputs: str
    weights: str
    terms: int
    """How many products are summed into each output."""
    obstacle: str = ""
    """Why the layer cannot run as one matmul of codes. Empty if it can."""
    spatial: int = 0
    """A convolution's number of spatial axes."""
    group_size: int = 0
    """Of the weight's scales, or 0 if it has no groups."""
    fits_vector: bool = False
    """Whether the CPU's vector kernel can compute it."""

    @classmethod
    def of(
        cls, inputs: Scheme, weights: Scheme, shape: tuple[int, ...], groups: int, zero_point: bool
    ) -> Self:
        """For a layer with a weight of this shape. `groups` are a convolution's."""
        terms, group = prod(shape[1:]), weights.block_columns
        ours, theirs = ((s.format, s.block_columns, s.scale_format) for s in (inputs, weights))
        if ours == theirs and (name := weights.block_format):
            return cls(name, name, terms)
        obstacles = {
            "a grouped convolution is not one matmul": groups > 1,
            "its weights have a zero point": zero_point,
            "its weights have a scale for each group": group,
            "its inputs have a scale for each group": inputs.block_columns,
        }
        obstacle = next((reason for reason, applies in obstacles.items() if applies), "")
        vector = _vector_reads(weights, shape) and not (zero_point or inputs.block_columns)
        formats = inputs.format.name, weights.format.name
        return cls(*formats, terms, obstacle, len(shape) - 2, group or 0, vector)


class Kernel(NamedTuple):
    formats: Mapping[str, Collection[tuple[str, str]]]
    """By a regex of architectures, the (input, weight) format pairs that the kernel takes."""
    most_terms: float = float("inf")
    triton_for: Callable[[Requirements], bool] | None = None
    """For a Triton kernel, which is opt-in: whether it computes a layer with these needs."""

    def takes(self, arch: str, inputs: str, weights: str) -> bool:
        patterns = (archs for archs, pairs in self.formats.items() if (inputs, weights) in pairs)
        return any(re.fullmatch(archs, arch) for archs in patterns)


def _pairs(*formats: str) -> set[tuple[str, str]]:
    return set(product(formats, formats))


_GPUS = r"sm([89]\d|\d{3})|gfx(90a|942|950|120[01])"
_FP8_GPUS = r"sm(89|9\d|\d{3})|gfx(942|950|120[01])"
_FP8 = {
    "gfx942": _pairs("e4m3fnuz", "e5m2fnuz", "e4m3fn"),  # the last through a conversion
    "gfx950|gfx120[01]": _pairs("e4m3fn", "e5m2"),
    r"sm(89|9\d|\d{3})": _pairs("e4m3fn", "e5m2") - {("e5m2", "e5m2")},
}
_EIGHT_BITS = _FP8 | {_GPUS: _pairs("int8")}
KERNELS = {  # FLOAT takes whatever none of these does
    SCALED_MM: Kernel(_FP8),
    INT_MM: Kernel({f"{_GPUS}|cpu-vnni": _pairs("int8")}, MOST_INT8_TERMS),
    BLOCK_MM: Kernel(  # its formats are names from `Scheme.block_format`
        {
            "sm90": _pairs("fp8-block"),
            r"sm\d{3}": _pairs("mxfp8") | _pairs("nvfp4"),
            "sm10[03]|gfx950": _pairs("mxfp8") | _pairs("mxfp4"),
        },
    ),
    TRITON_CONV: Kernel(
        _EIGHT_BITS, MOST_INT8_TERMS, lambda needs: 0 < needs.spatial <= 2 and not needs.obstacle
    ),
    TRITON_INT4: Kernel(
        {_GPUS: {("none", "int4")}},
        triton_for=lambda needs: not needs.spatial and needs.group_size % 16 == 0,
    ),
    TRITON_BLOCKS: Kernel(  # where the GPU has no block_mm
        {
            _FP8_GPUS: _pairs("fp8-block") | _pairs("mxfp8"),
            _GPUS: _pairs("mxfp4") | _pairs("nvfp4"),
        },
        triton_for=lambda needs: True,
    ),
}
_RECIPES = {"e4m3fnuz": "fp8-mi300", "e4m3fn": "fp8-h100", "int8": "int8"}


class Choice(NamedTuple):
    kernel: str
    reason: str


def kernel_for_input(x: Tensor, weight: Quantized, needs: Requirements) -> str:
    """The kernel that one call of a layer takes."""
    if suits_vector(x, needs) and vector_reads(weight):
        return VECTOR
    kernel = kernel_for(weight.codes.device, *needs)
    return kernel if x.numel() else FLOAT


def suits_vector(x: Tensor, needs: Requirements) -> bool:
    """Whether this is an input for the vector kernel: a short prompt, or a step of generation."""
    return needs.fits_vector and (has_few_rows(x) or has_few_rows(x, _most_rows(x.device, needs)))


def has_few_rows(x: Tensor, most: int = FEW_ROWS) -> bool:
    return devices.suits_vector_kernels(x) and 0 < x.numel() <= most * x.shape[-1]


def _most_rows(device: torch.device, needs: Requirements) -> int:
    is_float = device.type == "cpu" and kernel_for(device, *needs) == FLOAT
    return FEW_ROWS_FOR_FLOAT if is_float else FEW_ROWS


def vector_reads(weight: Quantized) -> bool:
    """Whether `vector.py` can decode this weight."""
    is_dense = weight.codes.is_contiguous() and weight.stored_scale.is_contiguous()
    is_centred = weight.zero_point is None or weight.scheme.format.bits == 4
    return is_dense and is_centred and _vector_reads(weight.scheme, weight.shape)


@cache
def _vector_reads(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    fmt, group = scheme.format, scheme.block_columns
    if len(shape) != 2 or not shape[0] or shape[1] < _VECTOR_WIDTH or scheme.via_fp8:
        return False
    if scheme.block_rows not in (None, 1) or scheme.scale_format not in (None, "bfloat16"):
        return False
    if fmt.name == "int4":
        group_fits = group is None or (group >= _VECTOR_WIDTH and group.bit_count() == 1)
        return group_fits and shape[1] % (2 * _VECTOR_WIDTH) == 0
    return group is None and fmt.is_native and (fmt.is_integer or fmt.dtype in AS_FLOAT16)


def choose(device: torch.device, needs: Requirements) -> Choice:
    """The kernel for a product on this device, and the reason, to show to a user."""
    arch = devices.architecture(device)
    kernel, reason = _choose(arch, needs, devices.wants_triton())
    if encodes_in_triton(device, needs.inputs, needs.weights) and kernel != FLOAT:
        reason += "; Triton quantizes inputs with a static scale or one for each token"
    if arch.startswith("cpu") and needs.fits_vector:
        few = f"; up to {_most_rows(device, needs)} rows take ptq's vector kernel"
        reason += few if devices.has_vector_kernel() else "; no vector kernel, as numba is off"
    return Choice(kernel, reason)


@devices.constant_when_compiled
def kernel_for(device: torch.device, *needs: Any) -> str:
    """The name of the kernel that `choose` picks for the fields of `Requirements`, in a forward.

    It warns once if a GPU has no native matmul for these formats.
    """
    return _announced(devices.architecture(device), Requirements(*needs), devices.wants_triton())


@devices.constant_when_compiled
def encodes_in_triton(device: torch.device, inputs: str, weights: str) -> bool:
    """Whether Triton makes the input's codes, for one of the other kernels to multiply."""
    arch = devices.architecture(device)
    return devices.wants_triton() and Kernel(_EIGHT_BITS).takes(arch, inputs, weights)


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
