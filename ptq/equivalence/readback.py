"""Checking a file of tensors: each layer, as its consumer reads it, against ptq's."""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq.equivalence.verdict import Findings, relative_l2
from ptq.layers import QuantLayer
from ptq.numerics.codes import decode, encode
from ptq.numerics.formats import FORMATS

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
    """The inputs lie a little off codes, so no rounding is a tie and none is a no-op.

    Some lie past the range, where a missing clamp or a wrong scale shows.
    """
    generator, fmt = torch.Generator().manual_seed(0), FORMATS[layer.record.inputs.format]
    noise = torch.randn(_ROWS, layer.geometry.in_channels, generator=generator)
    codes = decode(encode(noise * fmt.largest / 3, fmt)).clamp(min=-fmt.largest)
    if layer.input_scale is None:
        codes[:, 0] = fmt.largest
        x = codes / fmt.largest
    else:
        nudged = codes + 0.2 if fmt.is_integer else codes * 1.02
        x = nudged.where(codes < fmt.largest, 2 * codes) * layer.input_scale.cpu()
    x = x.to(layer.float_dtype)
    expected = layer.qdq_forward(x.to(layer.weight_codes.device))
    tolerance = max(1e-5, 2 * torch.finfo(layer.float_dtype).eps) + slack
    findings.add(name, "consumer", relative_l2(run(x), expected), tolerance)
