"""`evaluate`: how far a quantized model is from the float one."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ptq.errors import PtqError, VerificationError
from ptq.execution.batches import (
    Batch,
    Batches,
    call,
    collected,
    is_graph,
    named_inputs,
    named_outputs,
)
from ptq.execution.fixed_shapes import run_fitted
from ptq.execution.labels import labelled
from ptq.execution.patching import inference
from ptq.files import PathLike
from ptq.measure.estimates import Evaluation, summed_up
from ptq.measure.meaning import Meaning, Outputs
from ptq.measure.terms import batch_terms
from ptq.models import past
from ptq.models.pooling import pooling_of
from ptq.progress import bar


def evaluate(
    model: nn.Module | PathLike,
    reference: nn.Module,
    batches: Batches,
    *,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
) -> Evaluation:
    """Compare a quantized model, or the path of its ONNX file, with the float `reference`.

    Class labels come from `labels`, one tensor for each batch, from a batch's "labels" key, or from
    (input, label) pairs. `logits` names the output that holds class scores: by default the one
    called `logits`, or an unnamed one if there are labels. Padding is left out, and a masked
    language model is measured on masked tokens.
    """
    parts = []
    with ExitStack() as stack:
        stack.enter_context(inference(reference))
        run = _runner(model, reference, stack)
        meaning = Meaning(reference, logits, pooling_of(reference, model))
        for pair in labelled(reference, bar("Comparing", collected(reference, batches)), labels):
            batch, targets = meaning.as_used(*pair)
            found, expected = run(batch), named_outputs(call(reference, batch))
            parts.append(batch_terms(meaning, batch, targets, expected, found))
            del found, expected  # a language model's scores are large
    return summed_up(parts)


def require_finite(found: Evaluation) -> Evaluation:
    if not found.is_finite():
        raise not_finite()
    return found


def not_finite() -> VerificationError:
    return VerificationError(
        "the quantized model's outputs, or the float model's, hold NaN or infinity. Check the "
        "data, and in float16 try --dtype bfloat16 or float32."
    )


def _runner(
    model: nn.Module | PathLike, reference: nn.Module, stack: ExitStack
) -> Callable[[Batch], Outputs]:
    """Make a function from a batch to the named outputs of the module or ONNX file."""
    if not isinstance(model, str | os.PathLike):
        stack.enter_context(inference(model))
        return lambda batch: named_outputs(call(model, batch))
    from ptq.execution.onnx_session import session_of_export

    if not (path := Path(model).expanduser()).is_file():
        raise PtqError(f"the ONNX file {path} does not exist")
    session = session_of_export(path)
    if past.LAST_TOKEN in session.metadata:
        raise PtqError(f"{path} scores only the last token. Evaluate one without --last-token.")
    if is_graph(reference):
        return lambda batch: _graph_outputs(session, reference, batch)
    if any(name.startswith(f"{past.PAST}.") for name in session.inputs):
        return lambda batch: session.run(past.first_step(reference, batch, session.inputs))
    return lambda batch: run_fitted(session.run, session.inputs, named_inputs(reference, batch))


def _graph_outputs(session: Any, source: Any, batch: Batch) -> Outputs:
    """The export of an ONNX source has the source's inputs, such as a past that text lacks."""
    return run_fitted(session.run, session.inputs, source.completed(named_inputs(source, batch)))
