"""Compiles the Triton kernels for a GPU that need not be here. Prints the matrix instructions.

python -m tests.kernels.triton_assembly gfx942 sm90

It is a program of its own, because a process that interprets Triton cannot compile it.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from ptq.kernels import Operand, devices, triton_calls
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scales, Scheme


def calls(fp8):
    """What each launcher is given for a layer of a usual size."""
    one, row, half = torch.ones(()), torch.ones(256), torch.ones(64, 256, dtype=torch.bfloat16)
    transform, int4 = (
        InputTransform(row, row),
        Scheme(FORMATS["int4"], 1, 64, scale_format="bfloat16"),
    )
    yield "static", "encode", half, Quantizer(Scheme(fp8), one, transform)
    yield "token", "encode", half, Quantizer(Scheme(FORMATS["int8"], 1, None, True), None)
    for name, dtype in (("conv", fp8.dtype), ("conv int8", torch.int8)):
        x, weight = (Operand(torch.ones(256, 64, n, n).to(dtype), one) for n in (16, 3))
        yield name, "convolve", x, weight, row, half.dtype, (1, 1), (1, 1), ((1, 1), (1, 1))
    weight = Quantized.from_codes(int4, torch.ones(256, 256), Scales(torch.ones(256, 4)))
    yield "int4", "int4_linear", half, weight, row, half.dtype
    e4m3 = FORMATS["e4m3fn"]
    for scheme in (
        Scheme(e4m3, 128, 128),
        Scheme(e4m3, 1, 32, scale_format="e8m0"),
        Scheme(FORMATS["e2m1"], 1, 16, scale_format="e4m3fn"),
    ):
        operand = Quantized.from_codes(scheme, half.float(), Scales(half.float()))
        yield scheme.block_format, "block_product", operand, operand


def assembly(target, kernel, arguments):
    """Specialized as a launch would be: on constants, and on multiples of 16."""
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor) or value % 16 == 0:
            hints[index,] = [["tt.divisibility", 16]]
    compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target=target)
    return compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]


def instructions(arch):
    target = (
        GPUTarget("cuda", int(arch[2:]), 32) if arch[:2] == "sm" else GPUTarget("hip", arch, 64)
    )
    devices._architecture, launched, found = lambda device: arch, [], {}
    triton_calls._launch = lambda kernel, _, *lists: launched.append((kernel, sum(lists, [])))  # noqa: RUF017
    for name, function, *given in calls(FORMATS["e4m3fnuz" if arch == "gfx942" else "e4m3fn"]):
        getattr(triton_calls, function)(*given)
        text = assembly(target, *launched.pop())
        found[name] = " ".join(
            sorted(set(re.findall(r"v_mfma\w+|\b(?:wg)?mma[\w.]*sync\.aligned\.m[\w.]+", text)))
        )
    return found


if __name__ == "__main__":
    print(json.dumps({arch: instructions(arch) for arch in sys.argv[1:]}))
