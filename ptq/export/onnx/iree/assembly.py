"""Compiling a graph for MI300, and reading from the assembly which layers got 8-bit kernels."""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from ptq.equivalence.verdict import Compilation
from ptq.errors import PtqError
from ptq.execution.batches import float_dtype_of
from ptq.execution.signature import dtype_name
from ptq.export.onnx.graph import PRODUCTS, Graph
from ptq.export.onnx.iree import tools as iree_tools
from ptq.export.onnx.iree.work import work_of
from ptq.export.onnx.probes.calls import Probes
from ptq.layers import QuantLayer
from ptq.models.past import PAST

# The phase `flow` lists each launch of a kernel, with the lines of the source that it came from.
_DUMPS = (
    "--iree-hal-dump-executable-intermediates-to=isa",
    "--dump-compilation-phases-to=phases",
    "--mlir-print-debuginfo",
    "--mlir-print-local-scope",
    "--mlir-elide-elementsattrs-if-larger=8",
    "--mlir-elide-resource-strings-if-larger=8",
)
_PRODUCT = re.compile(rf'torch\.operator "onnx\.({"|".join(PRODUCTS)})"')
_LAUNCH = re.compile(r"flow\.dispatch \{?@[^:\s]+::@\"?([\w$.]+)")
_SOURCE_LINE = re.compile(r'\.mlir":(\d+):')
_KERNEL = re.compile(r'^\s*\.type\s+"?([\w$.]+)"?,@function$(.*?)^\.Lfunc_end', re.S | re.M)
_MATRIX_INSTRUCTIONS = {
    "fp8": re.compile(r"\bv_mfma_f32_\w+_fp8_fp8\b"),
    "int8": re.compile(r"\bv_mfma_i32_\w+_i8\b"),
}


def compile_for_gpu(
    layers: Mapping[str, QuantLayer], graph: Graph, mlir: Path, probes: Probes, keep: Path | None
) -> Compilation:
    """The binary is moved to `keep`, if that is given."""
    binary = iree_tools.compiled(mlir, (*iree_tools.FOR_GPU, *_DUMPS))
    if keep is not None:
        shutil.move(binary, keep)
    assembly = "".join(path.read_text() for path in mlir.with_name("isa").glob("*.rocmasm"))
    kernels = dict(_KERNEL.findall(assembly))
    using = {
        kind: {name for name, code in kernels.items() if pattern.search(code)}
        for kind, pattern in _MATRIX_INSTRUCTIONS.items()
    }
    launches = _launches(next(mlir.with_name("phases").glob("*.flow.mlir")))
    products = [node for node in graph.proto.graph.node if node.op_type in PRODUCTS]
    lines = dict(zip((node.output[0] for node in products), _product_lines(mlir), strict=False))
    instructions = {
        name: kind for name, line in lines.items() for kind in using if launches[line] & using[kind]
    }
    missed = {}
    for call, site in graph.sites.items():
        if (layer := layers.get(call.layer)) is not None:
            wanted = using["int8" if layer.record.weights.format == "int8" else "fp8"]
            for product in site.products:
                own = launches[lines[str(product.outputs[0].name)]]
                if not own & wanted:
                    missed[call.layer] = _reason(layer, own)
    for call, matmul in graph.matmuls.items():
        if not launches[lines[str(matmul.product.outputs[0].name)]] & using["fp8"]:
            missed[call.layer] = "IREE chose a vector kernel for this matmul of attention"
    return Compilation(
        gpu=iree_tools.GPU,
        kernels=len(kernels),
        fp8_kernels=len(using["fp8"]),
        int8_kernels=len(using["int8"]),
        layers=len({call.layer for call in graph.sites}),
        missed=missed,
        dtype=dtype_name(float_dtype_of(probes.model)),
        past_dtype=dtype_name(graph.input_types[f"{PAST}.0.key"]) if graph.has_past else None,
        work=work_of(layers, graph, probes, instructions),
        attention=tuple(dict.fromkeys(call.layer for call in graph.matmuls)),
    )


def _product_lines(mlir: Path) -> list[int]:
    """The line of each matmul and convolution. The importer keeps the order of the nodes."""
    with mlir.open(encoding="utf-8") as file:  # after the code, "{-#" starts the weights
        code = enumerate(takewhile(lambda line: not line.startswith("{-#"), file), start=1)
        return [n for n, line in code if line.startswith("    %") and _PRODUCT.search(line)]


def _launches(flow: Path) -> dict[int, set[str]]:
    """The kernels that compute each line of the source."""
    kernels = defaultdict(set)
    for line in flow.read_text(encoding="utf-8").splitlines():
        if launch := _LAUNCH.search(line):
            for number in _SOURCE_LINE.findall(line):
                kernels[int(number)].add(launch[1])
    if not kernels:
        raise PtqError("cannot read this IREE's list of kernels. Install the extra .[iree].")
    return kernels


def _reason(layer: QuantLayer, kernels: set[str]) -> str:
    geometry = layer.geometry
    if geometry.is_depthwise:
        return "a depthwise convolution is not a matrix product"
    if geometry.cropping:
        return "IREE has no matrix kernel for a transposed convolution"
    if not kernels:
        return "IREE computes it ahead of time, or inside the kernel of another operator"
    described = re.sub(r"^.*?dispatch_\d+_?", "", min(kernels))
    if min(geometry.shape[1], geometry.shape[0] // geometry.groups) < 16:
        return "it has fewer than 16 input or output channels, and IREE chose a vector kernel"
    if geometry.spatial and re.search(r"[_x]Dx", described):
        return "IREE chose a vector kernel for an image of dynamic size. Fix that with --shape"
    return f"IREE chose a vector kernel ({described})"
