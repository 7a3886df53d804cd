"""`write_report`: gather the facts, and fill in the page."""

from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ptq.equivalence import Verdict
from ptq.execution.batches import Batches, float_dtype_of
from ptq.execution.signature import make_inputs
from ptq.export.features import recipe_of
from ptq.export.verification import verify
from ptq.files import PathLike
from ptq.layers import quant_layers
from ptq.layers.embedding import embedding_records
from ptq.layers.records import mean_bits, record_of
from ptq.measure.ceiling import far_from_float
from ptq.models.provenance import public_name, size_in_bytes, source_files
from ptq.outputs import REPORT, SEAL, Output
from ptq.progress import samples_in_words
from ptq.recipe import Recipe
from ptq.recipe.settings import Quality
from ptq.report.rows import advice, rows_of
from ptq.version import __version__

_WORST = 10
_COUNTS = ("samples", "own_samples")


def write_report(
    model: nn.Module,
    path: PathLike,
    batches: Batches | None = None,
    onnx: PathLike | None = None,
    *,
    overwrite: bool = False,
) -> Verdict | None:
    """Write a self-contained page, and return the verdict of the equivalence checks that it ran.

    They run on `batches`, or on seeded inputs like those of calibration. With neither, the page
    says that they did not run, and this returns None. Its other figures are calibration's.
    """
    return write_page(model, Output.at(path, REPORT, overwrite), batches, onnx)


class OnData(NamedTuple):
    """What the data that a report was given shows, in place of calibration's figures."""

    counts: str
    distance: dict[str, float] | None
    """None if the float model was not at hand."""


def write_page(
    model: nn.Module,
    output: Output,
    batches: Batches | None,
    onnx: PathLike | None,
    on_data: OnData | None = None,
) -> Verdict | None:
    record = record_of(model)
    rows = rows_of(quant_layers(model))
    graph = [Path(f"{onnx}{end}").expanduser() for end in ("", ".data") if onnx is not None]
    output = output.checked(chain(graph, source_files(model)))
    if batches is None and record.signature is not None and record.signature.can_be_made_up():
        batches = [make_inputs(record.signature, 0, float_dtype_of(model))]
    verdict = None if batches is None else verify(model, batches, onnx)
    distance = on_data.distance if on_data else record.distance
    worst = sorted((row for row in rows if row.error), key=lambda row: -row.error)[:_WORST]
    embeddings = embedding_records(model)
    records = [*(row.record for row in rows), *embeddings.values()]
    quantized = sum(each.own_weights for each in records)
    recipe = recipe_of(model)
    ceiling = recipe.quality or Recipe.load(recipe, ["quality=true"]).quality or Quality()
    page = _template().render(
        version=__version__,
        record=record,
        size=size_in_bytes(model),
        bits=mean_bits(records),
        share=quantized / max(1, quantized + sum(layer.weights for layer in record.skipped)),
        embeddings=embeddings,
        seal=SEAL,
        name=public_name(record.provenance),
        distance=distance,
        counted=distance and samples_in_words(*(int(distance.get(key, 0)) for key in _COUNTS)),
        far=distance and far_from_float(distance, ceiling),
        verdict=verdict,
        onnx=onnx is not None,
        on_data=on_data,
        rows=rows,
        worst=worst,
        advice=advice(model, worst[:5]),
    )
    with output.written() as new:
        new.write_text(page, encoding="utf-8", errors="backslashreplace")
    return verdict


def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = _percent
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def _percent(share: float | None) -> str:
    if not share:
        return "0" if share == 0 else ""
    return "<0.01%" if share < 5e-5 else f"{share:.2%}" if share < 0.01 else f"{share:.1%}"
