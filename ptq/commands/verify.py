"""`ptq verify`: run the equivalence checks on a checkpoint, and on its ONNX export if given."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError

_CHECKS = {
    "codes": "QDQ and QOp codes",
    "qdq": "QDQ against float64",
    "qop": "QOp against float64",
    "rows": "Embeddings against float64",
    "onnx": "ONNX checker",
    "target": "The target's rules",
    "weights": "Weights in the graph",
    "lockstep": "Lockstep",
    "range": "Layers past their range",
    "embedding": "Every embedding row",
    "experts": "Routes to every expert",
    "deployed": "Lockstep as deployed",
    "operators": "Optimized operators",
    "end-to-end": "End to end as deployed",
    "iree": "Lockstep on IREE's CPU backend",
    "iree-end-to-end": "End to end on IREE's CPU backend",
    "read-back": "Tensors read back",
    "loaded": "Tensors as transformers loads them",
    "consumer": "The consumer's own code",
    "tokens": "Tokens in llama.cpp",
    "predictions": "Predictions in llama.cpp",
}
_MOST_FAILURES = 20


def text(result: Result) -> str:
    export = result["onnx"] or result["exported"]
    lines = details(result, [] if export else tables.kernels(result))
    if not result["ok"]:
        return "\n".join([_table_of_checks(result), *lines, *_failures(result)])
    compared = f"QDQ, QOp and {export}" if export else "QDQ and QOp"
    return "\n".join([f"{compared} agree: {len(result['layers'])} checks passed.", *lines])


def details(result: Result, more_rows: Sequence[list[str]] = ()) -> list[str]:
    """The lines that follow a verdict: what a graph takes, and which checks did not run."""
    rows, skips = [*_graph_rows(result), *more_rows], result["skipped_checks"]
    skipped = (f"SKIPPED {skip['count']} ({skip['check']}): {skip['reason']}" for skip in skips)
    return [*tables.table(rows).splitlines(), *skipped]


def _table_of_checks(result: Result) -> str:
    rows = [["Check", "Passed", "Worst error", "Tolerance"]]
    for check, label in _CHECKS.items():
        if records := [record for record in result["layers"] if record["check"] == check]:
            worst = max(records, key=lambda r: (not r["ok"], r["error"] / (r["tolerance"] or 1)))
            passed = f"{sum(record['ok'] for record in records)} of {len(records)}"
            rows.append([label, passed, f"{worst['error']:.1e}", f"{worst['tolerance']:.1e}"])
    return tables.table(rows)


def _failures(result: Result) -> Iterator[str]:
    failed = [record for record in result["layers"] if not record["ok"]]
    for record in failed[:_MOST_FAILURES]:
        measured = f"error {record['error']:.2g}, tolerance {record['tolerance']:.2g}"
        parts = [record["detail"], measured if math.isfinite(record["error"]) else ""]
        yield f"FAILED {record['name']} ({record['check']}): {'; '.join(filter(None, parts))}"
    yield f"Not equivalent: {len(failed)} checks failed."


def _graph_rows(result: Result) -> list[list[str]]:
    """Table rows for an ONNX file's inputs, and for the kernels that IREE compiled it to."""
    shapes = (result["shapes"] or {}).items()
    rows = [["Input", f"{name} [{', '.join(map(str, shape))}]"] for name, shape in shapes]
    if result["conditions"]:
        rows.append(["Runs only if", ", ".join(result["conditions"])])
    if iree := result["iree"]:
        kinds = [kind for kind in ("fp8", "int8") if iree[f"{kind}_kernels"]] or ["fp8"]
        counts = (f"{iree[f'{kind}_kernels']} use {kind.upper()}" for kind in kinds)
        missed, matmuls = iree["missed"].keys(), set(iree["attention"])
        reached = f"{iree['layers'] - len(missed - matmuls)} of {iree['layers']} quantized layers"
        if matmuls:
            reached += f", and {len(matmuls - missed)} of {len(matmuls)} matmuls of attention"
        kernels = f"of {iree['kernels']} kernels, {' and '.join(counts)} matrix instructions"
        past = f", and {iree['past_dtype']} for the past" if iree["past_dtype"] else ""
        rows.append(["Types", f"{iree['dtype']} around the layers{past}"])
        rows += [[f"IREE for {iree['gpu']}", kernels], ["On those kernels", reached]]
        rows += [_work_row(kind, work) for kind, work in iree["work"].items()]
        by_reason = defaultdict(list)
        for name, reason in iree["missed"].items():
            by_reason[reason].append(name)
        rows += [["Not on them", f"{', '.join(names)}: {why}"] for why, names in by_reason.items()]
    elif any(r["check"] == "target" and r["detail"] == "iree" for r in result["layers"]):
        failed = any(record["check"] == "iree" for record in result["layers"])
        rows.append(["IREE", "failed" if failed else "not run"])
    return rows


def _work_row(kind: str, work: Result) -> list[str]:
    """The share of a call's multiply-adds on matrix instructions of 8 bits, and then the rest."""
    rest, total = dict(work["multiply_adds"]), max(1, sum(work["multiply_adds"].values()))
    fast = {name: rest.pop(name) for name in ("fp8", "int8") if name in rest} or {"fp8": 0}
    shares = [f"{count / total:.1%} on {name.upper()} instructions" for name, count in fast.items()]
    shares += [f"{count / total:.1%} in {name}" for name, count in rest.items()]
    sizes = ", ".join(f"{word} {size}" for word, size in work["sizes"].items())
    return [f"Multiply-adds of a {kind}", ", ".join(shares) + (f" (at {sizes})" if sizes else "")]


@o.command(text, o.OPTIONAL_MODEL, o.DATA_TO_CHECK, o.STREAMING)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    provider: Annotated[
        str | None, Option(help="ONNX Runtime's execution provider. Default: cpu")
    ] = None,
    exported: o.Exported = None,
) -> Result:
    """Check that QDQ, QOp and an export compute the same thing. Exits 1 if they do not."""
    from ptq.commands import opening, results
    from ptq.export.verification import verify

    has_graphs = onnx is not None
    if exported is not None:
        from ptq.export.formats import format_of

        if onnx is not None:
            raise PtqError("give either --onnx or --exported")
        format, reader = format_of(exported)
        has_graphs = format.traces
    if has_graphs:
        opening.prepare_to_check_graphs(folder)
    options = opening.streaming_if(not has_graphs, shared.model)
    model = opening.open_checkpoint(folder, opening.widened_if(has_graphs, folder, options))
    batches = opening.check_batches(model, folder, shared)
    verdict = verify(model, batches, onnx, provider=provider)
    if exported is not None:
        verdict += reader.verify(model, batches, exported)
    fields = results.verdict_fields(folder, model, verdict, onnx)
    return fields | {"exported": exported and str(exported)}
