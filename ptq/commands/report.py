"""`ptq report`: write an HTML page about a checkpoint's accuracy."""

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ptq.commands import feeding, tables
from ptq.commands import options as o
from ptq.commands.harness import Result
from ptq.errors import PtqError, warn, warnings_kept
from ptq.files import data_file, hub_repository_of
from ptq.outputs import REPORT, Output

if TYPE_CHECKING:
    from ptq.models.loading import ModelOptions


def text(result: Result) -> str:
    failed = "" if result["ok"] else ". An equivalence check FAILED."
    return f"{tables.table(_fed_rows(result['fed']))}\nWrote {result['report']}{failed}".lstrip()


@o.command(text, o.OPTIONAL_MODEL, o.DATA_TO_CHECK)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    out: Annotated[
        Path | None,
        Option(help="Default: DIR/report.html, or report.html for a hub id", metavar="FILE"),
    ] = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Write one HTML page that shows where accuracy went. Exits 1 if a check in it fails."""
    from ptq.commands import opening
    from ptq.layers.records import add_warnings, record_of
    from ptq.report.page import write_page

    data, name = shared.optional_data, Path("report.html")
    out = out or (name if hub_repository_of(folder.absolute()) else folder / name)
    graph = [] if onnx is None else [onnx, data_file(onnx)]
    inputs = chain(graph, opening.input_files(shared.model, data, folder))
    output = Output(out, REPORT, overwrite).checked(inputs)
    options = opening.widened_if(onnx is not None, folder, shared.model)
    with warnings_kept() as about_reference:
        reference = _float_model(folder, options) if data else None
    if reference is None:
        model = opening.open_checkpoint(folder, options)
    else:
        model = opening.open_pair(folder, options, reference)
        if any("are not those that" in message for message in about_reference):
            other = "the float model given to this report is not the one that was quantized"
            add_warnings(model, other)
    signature, samples = record_of(model).signature, opening.check_samples(model, folder, shared)
    has_inputs = samples or (signature and signature.can_be_made_up())
    checked = opening.check_batches(model, folder, shared, samples) if has_inputs else None
    fed = None if samples is None else feeding.fields(model, samples)
    on_data = samples and fed and _measured(model, reference, samples, feeding.counts(fed))
    verdict = write_page(model, output, checked, onnx, on_data or None)
    ok = verdict is None or verdict.ok
    return {"checkpoint": str(folder), "report": str(out), "ok": ok, "fed": fed}


def _float_model(folder: Path, options: "ModelOptions") -> Any:
    """The float model, or None if the checkpoint's own cannot be had here."""
    from ptq.commands.opening import open_reference

    try:
        return open_reference(folder, options)
    except PtqError as error:
        if options.model:
            raise
        warn(f"the distance from float is not measured on this data: {error}")
        return None


def _measured(model: Any, reference: Any, samples: Any, counts: str) -> Any:
    """Measure each layer's inputs on the samples and, with a `reference`, the distance from it."""
    from ptq.execution.batches import call
    from ptq.execution.patching import inference
    from ptq.layers import quant_layers
    from ptq.measure.diagnosis import inputs_measured, note
    from ptq.measure.evaluation import evaluate
    from ptq.report.page import OnData

    for layer in quant_layers(model).values():  # a layer that the data does not reach shows nothing
        note(layer, input_error=None, clipped=None, flushed=None)
    with inputs_measured(model):
        if reference is not None:
            found = evaluate(model, reference, list(samples.scored_batches(reference)))
            return OnData(counts, found.figures())
        with inference(model):
            for batch in samples.batches(model):
                call(model, batch)
    return OnData(counts, None)


def _fed_rows(fed: Result | None) -> list[list[str]]:
    return [["Measured on", feeding.counts(fed)], *feeding.rows(fed)] if fed else []
