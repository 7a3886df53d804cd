"""Running attention's matmuls and its cache's roundings alone, on values that no probe gives."""

import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, relative_l2
from ptq.execution.batches import float_dtype_of
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx.graph import Graph, MatmulSite
from ptq.layers.attention import quant_matmuls
from ptq.models.kv_cache import cache_quantizers
from ptq.numerics.quantizer import Quantizer

_SIZES = (2, 35, 131, 133)  # of the batch, rows, terms and columns: each past one of IREE's tiles
_TOLERANCE = 1e-4


def check_matmul_ranges(
    model: nn.Module, graph: Graph, runtime: Runtime, findings: Findings
) -> None:
    matmuls, generator = quant_matmuls(model), torch.Generator().manual_seed(0)
    for this, site in graph.matmuls.items():
        if this.layer not in matmuls:
            findings.fail(this.layer, "range", "the graph quantizes it, and the model does not")
            continue
        (attention, matmul), feeds = matmuls[this.layer], {}
        for operand, shape in zip(matmul, _shapes(site), strict=True):
            x = _across_the_range(attention.quantizer(operand), shape, generator)
            feeds[f"{this.prefix}/{operand}"] = x
        cuts = {str(value.name): name for value, name in zip(site.inputs, feeds, strict=True)}
        found = Session(runtime, graph.part([(site.output, cuts)]), optimize=False).run(feeds)
        error = relative_l2(found[site.output], attention.qdq_product(matmul, *feeds.values()))
        findings.add(this.layer, "range", error, _TOLERANCE, "on operands past their range")


def check_cache_ranges(
    model: nn.Module, graph: Graph, runtime: Runtime, findings: Findings
) -> None:
    quantizers, generator = cache_quantizers(model), torch.Generator().manual_seed(0)
    limits = torch.finfo(dtype := float_dtype_of(model))
    for this, site in graph.roundings.items():
        owner, _, operand = this.layer.rpartition(".")
        if not hasattr(quantizers.get(owner), f"{operand}_scale"):
            findings.fail(this.layer, "range", "the graph rounds it, and the model does not")
            continue
        own = quantizers[owner].quantizer(operand)
        x = _across_the_range(own, [2, 2, 16, 16], generator).clamp(limits.min, limits.max)
        part = graph.part([(site.output, {str(site.input.name): "probe"})], any_shape=True)
        found = Session(runtime, part, optimize=False).run({"probe": (x := x.to(dtype))})
        error = relative_l2(found[site.output], own.fake_quantize(x))
        findings.add(this.layer, "range", error, max(_TOLERANCE, limits.eps), "past its range")


def _across_the_range(quantizer: Quantizer, shape: list[int], generator: torch.Generator) -> Tensor:
    """Values from a hundredth of the quantizer's range to a thousand times it."""
    exponents = 5 * torch.rand(shape, generator=generator).square() - 2
    x = torch.randn(shape, generator=generator) * 10**exponents
    _, scale = quantizer.prepare(x)
    return x.to(scale.device) * quantizer.scheme.format.largest * scale


def _shapes(site: MatmulSite) -> list[list[int]]:
    """The operands' own shapes, with a size for each dynamic axis."""
    sizes, places = list(_SIZES), ((0, 1, 2), (0, 2, 3))
    for value, own in zip(site.inputs, places, strict=True):
        for place, size in zip(own, value.shape or (), strict=False):
            sizes[place] = size if isinstance(size, int) else sizes[place]
    return [[sizes[place] for place in own] for own in places]
