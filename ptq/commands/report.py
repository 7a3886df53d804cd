"""`ptq report`: write an HTML page about a checkpoint's accuracy."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from ptq.commands import feeding, tables
from ptq.commands import options as o
from ptq.commands.harness import Result
from ptq.files import check_file_destination, data_file


def text(result: Result) -> str:
    failed = "" if result["ok"] else ". An equivalence check FAILED."
    return f"{tables.table(_fed_rows(result['fed']))}\nWrote {result['report']}{failed}".lstrip()


@o.command(text, o.OPTIONAL_MODEL, o.DATA_TO_CHECK)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    out: Annotated[Path | None, Option(help="Default: DIR/report.html", metavar="FILE")] = None,
) -> Result:
    """Write one HTML page that shows where accuracy went. Exits 1 if a check in it fails."""
    from ptq.commands import opening
    from ptq.execution import batches, patching
    from ptq.layers.records import record_of
    from ptq.measure.diagnosis import inputs_measured
    from ptq.report.page import write_page

    data, out = shared.optional_data, out or folder / "report.html"
    graph = [] if onnx is None else [onnx, data_file(onnx)]
    check_file_destination(out, chain(graph, opening.input_files(shared.model, data, folder)))
    model = opening.open_checkpoint(folder, shared.model)
    has_inputs = data is not None or record_of(model).signature is not None
    samples = opening.check_samples(model, folder, shared)
    checked = opening.check_batches(model, folder, shared, samples) if has_inputs else None
    if data is not None and checked:
        with patching.inference(model), inputs_measured(model):
            for batch in checked:
                batches.call(model, batch)
    fed = None if samples is None else feeding.fields(model, samples)
    shown = _fed_rows(fed)
    if out.resolve().is_relative_to(folder.resolve()):  # people publish a checkpoint's folder
        shown = shown[:-1]
    verdict = write_page(model, out, checked, onnx, shown)
    ok = verdict is None or verdict.ok
    return {"checkpoint": str(folder), "report": str(out), "ok": ok, "fed": fed}


def _fed_rows(fed: Result | None) -> list[list[str]]:
    """The sample comes last."""
    return [["Measured on", feeding.counts(fed)], *feeding.rows(fed)] if fed else []
