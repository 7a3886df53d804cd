"""Checking a file of tensors: each layer, as its consumer reads it, against ptq's."""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq.equivalence.verdict import Findings, relative_l2
from ptq.layers import QuantLayer, parts_of
from ptq.numerics.codes import round_, step_at

_ROWS = 8


def check_equal(
    findings: Findings,
    name: str,
    found: Tensor | None,
    expected: Tensor | None,
    what: str,
    check: str = "read-back",
) -> None:
    if found is None or expected is None:
        error = 0.0 if found is expected else float("inf")
    else:
        error = relative_l2(found.float(), expected.float())
    findings.add(name, check, error, 0.0, what if error else "")


def check_consumer(
    findings: Findings,
    name: str,
    layer: QuantLayer,
    run: Callable[[Tensor], Tensor],
    slack: float = 0,
) -> None:
    """Compare `run`, the layer as its consumer computes it, with ours."""
    x = _probe(layer).to(layer.float_dtype)
    expected = layer.qdq_forward(x.to(layer.weight_codes.device))
    tolerance = max(1e-5, 2 * torch.finfo(layer.float_dtype).eps) + slack
    findings.add(name, "consumer", relative_l2(run(x), expected), tolerance)


def _probe(layer: QuantLayer) -> Tensor:
    """Inputs that lie a little off codes, so that no rounding is a tie and none is a no-op.

    Some lie past a static range, where a missing clamp or a wrong scale shows.
    """
    generator, inputs = torch.Generator().manual_seed(0), parts_of(layer).inputs
    shape, fmt = (_ROWS, layer.geometry.in_channels), inputs.scheme.format
    x = torch.randn(shape, generator=generator).to(layer.weight_codes.device)
    plain = inputs._replace(transform=inputs.transform.unrotated())
    if inputs.scheme.grouped:
        # A group's scale is rounded too. Values that have been through twice have exact scales.
        x = x if inputs.global_scale is None else x * inputs.global_scale * 256
        x = plain.fake_quantize(plain.fake_quantize(x))
        x *= 1 - 0.015 * torch.rand(shape, generator=generator).to(x.device)
    elif inputs.rounds:
        x = x if inputs.scale is None else x * inputs.scale * fmt.largest / 2
        exact, _ = plain.in_codes(x)
        x *= (round_(exact.clone(), fmt) - exact).abs() < step_at(exact, fmt) / 4
    return inputs.transform.rotated(x).cpu()
