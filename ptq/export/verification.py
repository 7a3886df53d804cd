"""`verify`: check a quantized model, and its ONNX file if it has one."""

from pathlib import Path

from torch import nn

from ptq.equivalence import Findings, Verdict
from ptq.equivalence.checks import check_model
from ptq.errors import PtqError
from ptq.execution.batches import Batches, require_module
from ptq.execution.placement import on_one_device, placed
from ptq.files import PathLike


def verify(
    model: nn.Module, batches: Batches, onnx: PathLike | None = None, *, provider: str | None = None
) -> Verdict:
    """Check that QDQ and QOp agree in every layer and, given `onnx`, that the graph does too.

    `provider` is the execution provider of ONNX Runtime to run it on; by default the CPU. A failed
    check is reported in the verdict, not raised. The model is left as it was.
    """
    require_module(model)
    if onnx is None and provider is not None:
        raise PtqError("a provider runs an ONNX file, so name that too: --onnx FILE")
    with placed(model, keep=False) if onnx is None else on_one_device(model):
        if onnx is not None:
            from ptq.export.onnx.checks.stages import verify_file  # ONNX is slow to import

            return verify_file(model, batches, Path(onnx).expanduser(), provider)
        check_model(model, batches, findings := Findings())
    return findings.verdict()
