"""The checks that need no export, each against a float64 reference.

In every layer, QDQ and QOp have to use the same codes on a real input, and match the reference. In
every embedding, each row has to be its codes times their scales.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ptq import kernels
from ptq.equivalence.verdict import Findings
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import Batch, Batches, call, collected, device_of
from ptq.execution.labels import inputs_only
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.layers import QuantEmbedding, QuantLayer, parts_of, quant_embeddings, quant_layers
from ptq.layers.attention import QuantAttention, products_replaced, quant_attentions
from ptq.layers.embedding import table_of
from ptq.layers.experts import Experts, experts_in
from ptq.layers.swap import forwards_replaced
from ptq.numerics.formats import Format
from ptq.numerics.quantized import Quantized
from ptq.progress import bar

# FP8 tensor cores keep about 14 bits of a partial sum. Without fast accumulation, they hand it
# over to float32 every 128 terms.
_HARDWARE_TOLERANCE = 2.0**-10
_ROWS_FOR_IDLE_EXPERTS = 16
_ROWS_AT_ONCE = 2048


def check_model(model: nn.Module, batches: Batches, findings: Findings) -> list[Batch]:
    """Returns the batches without their labels, for the checks of an export to use too."""
    layers, reached = quant_layers(model), set[str]()

    def forward(name: str, layer: QuantLayer, x: Tensor) -> Tensor:
        if not x.numel():
            return layer.qdq_forward(x)
        if not x.isfinite().all():
            raise PtqError(f"cannot verify: the input of {name} holds NaN or infinity")
        reached.add(name)
        return _check_layer(name, layer, x, findings)

    with inference(model), full_precision():
        if not (data := list(inputs_only(model, collected(model, batches)))):
            raise PtqError("cannot verify: there is no data")
        with forwards_replaced(layers, forward), ExitStack() as hooks:
            hooks.enter_context(_attention_checked(model, findings))
            for experts in experts_in(model).values():
                hooks.enter_context(experts.register_forward_pre_hook(_run_idle, with_kwargs=True))
            for batch in bar("Checking QDQ and QOp", data):
                call(model, batch)
        if layers and not reached:
            raise PtqError("cannot verify: the data reached no quantized layer")
        if unreached := [name for name in layers if name not in reached]:
            reason = f"the data did not reach {listing(unreached)}"
            findings.skip("qop", reason, len(unreached))
            warn(f"some layers are unchecked: {reason}")
        _check_embeddings(model, findings)
    return data


def _run_idle(experts: Experts, args: Any, kwargs: Any) -> None:
    """Run the experts that get no token on some of the others' tokens, so that all are checked."""
    routes = experts.routes(*args, **kwargs)
    for index, chosen in enumerate(routes.chosen):
        if not chosen.any():
            experts.expert(index, routes.all_tokens(index)[-_ROWS_FOR_IDLE_EXPERTS:])


def _check_layer(name: str, layer: QuantLayer, x: Tensor, findings: Findings) -> Tensor:
    outputs = {"qdq": layer.qdq_forward(x), "qop": layer.qop_forward(x)}
    parts, geometry = parts_of(layer), layer.geometry
    scheme, (smoothed, scale) = parts.inputs.scheme, parts.inputs.prepare(x)
    codes = _nearest_code(smoothed / scale, scheme.format)
    for used in (scheme.round(smoothed, scale), scheme.encode(smoothed, scale)):
        findings.add(name, "codes", (used.double() != codes).double().mean().item(), 0.0)

    if scheme.grouped:  # its scales cannot be applied after the sum
        codes, scale = codes * scale, scale.new_ones(())
    weight = parts.weight.centered().double().mul_(parts.weight.scales())
    biases = (t.double() for t in (layer.bias, layer.bias_offset) if t is not None)
    bias = sum(map(geometry.on_channels, biases), weight.new_zeros(()))
    reference = geometry.apply(codes, weight) * scale + bias
    # Rounding error grows with the terms' magnitudes, however much the terms then cancel.
    magnitude = geometry.apply(codes.abs().float(), weight.abs_().float()).double() * scale
    magnitude = magnitude + bias.abs()

    for check, output in outputs.items():
        tolerance = (8 + 4 * math.sqrt(geometry.reduction)) * 2.0**-23
        slack, detail = 0.0 * bias, ""
        if check == "qop":
            kernel, reason = parts.kernel()
            detail = f"{kernel}: {reason}"
            if kernel == kernels.SCALED_MM:
                handovers = max(1, layer.fast_accum * geometry.reduction / 128)
                tolerance += _HARDWARE_TOLERANCE * handovers
                slack = bias.abs() * torch.finfo(output.dtype).eps  # it takes the bias in that type
            elif kernel == kernels.BLOCK_MM:
                tolerance += _HARDWARE_TOLERANCE
                slack = (reference - bias).abs() * 2.0**-8  # its product comes in bfloat16
            elif kernel in (kernels.TRITON_CONV, kernels.TRITON_BLOCKS):
                tolerance += 0 if scheme.format.is_integer else _HARDWARE_TOLERANCE
        error = _error(layer, output, reference, magnitude, tolerance, slack)
        findings.add(name, check, error, tolerance, detail)
    return outputs["qdq"]


@contextmanager
def _attention_checked(model: nn.Module, findings: Findings) -> Iterator[None]:
    """While this is open, each matmul of attention is checked as a layer is."""
    reached = set()

    def product(name: str, attention: QuantAttention, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        outputs = {"qdq": attention.qdq_product(matmul, a, b)}
        if not (a.numel() and b.numel()):
            return outputs["qdq"]
        if not (a.isfinite().all() and b.isfinite().all()):
            raise PtqError(f"cannot verify: an operand of {name} holds NaN or infinity")
        reached.add(attention)
        outputs["qop"], real = attention.qop_product(matmul, a, b), []
        for operand, x in zip(matmul, (a, b), strict=True):
            x, scale = attention.quantizer(operand).prepare(x)
            codes = _nearest_code(x / scale, attention.scheme.format)
            wrong = attention.scheme.round(x, scale).double() != codes
            findings.add(name, "codes", wrong.double().mean().item(), 0.0)
            real.append(codes * scale)
        reference, magnitude = real[0] @ real[1], real[0].abs() @ real[1].abs()
        tolerance = (8 + 4 * math.sqrt(a.shape[-1])) * 2.0**-23
        for check, output in outputs.items():
            error = (output - reference).abs() / magnitude.clamp(min=1e-30)
            findings.add(name, check, error.max().item(), tolerance)
        return outputs["qdq"]

    with products_replaced(model, product):
        yield
    if unreached := [name for name, m in quant_attentions(model).items() if m not in reached]:
        reason = f"the data did not reach the attention of {listing(unreached)}"
        findings.skip("qop", reason, len(unreached))


def _error(
    layer: QuantLayer,
    output: Tensor,
    reference: Tensor,
    magnitude: Tensor,
    tolerance: float,
    slack: Tensor,
) -> float:
    """The largest error as a share of the magnitude, beyond rounding to the output's type."""
    if output.shape != reference.shape or output.dtype != layer.float_dtype:
        return math.inf
    low = high = reference
    if layer.output_scale is not None:  # the result may lie on either side of a rounding tie
        reach = magnitude * tolerance
        finish = parts_of(layer).finish
        low, high = (finish(reference + s, reference.dtype) for s in (-reach, reach))
    info, found = torch.finfo(output.dtype), output.double()
    distance = (found - found.clamp(low, high)).abs()
    excess = distance - slack - info.eps * (reference.abs() + info.smallest_normal)
    return torch.where(excess <= 0, 0, excess / magnitude).max().item()


def _nearest_code(values: Tensor, fmt: Format) -> Tensor:
    """Round to the format in float64 arithmetic, sharing nothing with the cast under test."""
    values = values.double().clamp(fmt.lowest, fmt.largest)
    if fmt.bits == 32:
        return values
    if fmt.is_integer:
        return values.round()
    smallest_normal, steps = _grid(fmt)
    exponent = values.abs().clamp(min=smallest_normal).view(torch.int64) & (0x7FF << 52)
    step = exponent.view(torch.float64) / steps
    return (values / step).round() * step


@cache
def _grid(fmt: Format) -> tuple[float, int]:
    """An FP8 format's smallest normal value and its steps to the octave, read off its codes."""
    if not fmt.is_native:  # no dtype has just its codes
        return fmt.smallest_normal, fmt.steps_per_octave
    values = torch.arange(128, dtype=torch.uint8).view(fmt.dtype).double()
    steps = int(((values >= 1) & (values < 2)).sum())
    return values[steps].item(), steps


def _check_embeddings(model: nn.Module, findings: Findings) -> None:
    for name, embedding in quant_embeddings(model).items():
        table, transform = table_of(embedding)
        tolerance = 4 * torch.finfo(embedding.float_dtype).eps
        for ids in all_ids(embedding, device_of(model)):
            exact = transform.out_of_weight(_in_float64(table, ids)) * embedding.record.gain
            error = (embedding(ids) - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-3)
            findings.add(name, "rows", error.max().item(), tolerance)


def _in_float64(table: Quantized, ids: Tensor) -> Tensor:
    """Consecutive rows of the table, with the scale of each weight found by its coordinates."""
    (count, width), scheme = table.shape, table.scheme
    stored, fitted = table.codes[int(ids[0]) : int(ids[-1]) + 1], table.fitted
    codes = table._replace(shape=(len(ids), width), codes=stored).float_codes().double()
    height, size = scheme.block_rows or count, scheme.block_columns or width
    columns = torch.arange(width, device=ids.device) // size

    def of_each(values: Tensor | None) -> Tensor | int:
        if values is None:
            return 0
        return values.reshape(-(-count // height), -1)[ids // height][:, columns]

    return (codes - of_each(fitted.zero_point)) * of_each(fitted.scale) + of_each(fitted.offset)


def all_ids(embedding: QuantEmbedding, device: torch.device) -> Iterator[Tensor]:
    yield from torch.arange(embedding.num_embeddings, device=device).split(_ROWS_AT_ONCE)
