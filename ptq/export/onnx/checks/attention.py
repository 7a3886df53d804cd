"""Running the nodes of each matmul of attention alone, on operands that no probe would give."""

import torch
from torch import nn

from ptq.equivalence import Findings, relative_l2
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx.graph import Graph, MatmulSite
from ptq.layers.attention import quant_matmuls

_SIZES = (2, 35, 131, 133)  # of the batch, rows, terms and columns: each past one of IREE's tiles
_TOLERANCE = 1e-4


def check_matmul_ranges(
    model: nn.Module, graph: Graph, runtime: Runtime, findings: Findings
) -> None:
    """Each operand goes from a hundredth of its range to a thousand times it."""
    matmuls, generator = quant_matmuls(model), torch.Generator().manual_seed(0)
    for this, site in graph.matmuls.items():
        if this.layer not in matmuls:
            findings.fail(this.layer, "range", "the graph quantizes it, and the model does not")
            continue
        (attention, matmul), feeds = matmuls[this.layer], {}
        for operand, shape in zip(matmul, _shapes(site), strict=True):
            scale = attention.scale(operand)
            exponents = 5 * torch.rand(shape, generator=generator).square() - 2
            x = (torch.randn(shape, generator=generator) * 10**exponents).to(scale.device)
            feeds[f"{this.prefix}/{operand}"] = x * attention.scheme.format.largest * scale
        cuts = {str(value.name): name for value, name in zip(site.inputs, feeds, strict=True)}
        found = Session(runtime, graph.part([(site.output, cuts)]), optimize=False).run(feeds)
        error = relative_l2(found[site.output], attention.qdq_product(matmul, *feeds.values()))
        findings.add(this.layer, "range", error, _TOLERANCE, "on operands past their range")


def _shapes(site: MatmulSite) -> list[list[int]]:
    """The operands' own shapes, with a size for each dynamic axis."""
    sizes, places = list(_SIZES), ((0, 1, 2), (0, 2, 3))
    for value, own in zip(site.inputs, places, strict=True):
        for place, size in zip(own, value.shape or (), strict=False):
            sizes[place] = size if isinstance(size, int) else sizes[place]
    return [[sizes[place] for place in own] for own in places]
