"""`ptq verify`: run the equivalence checks on a checkpoint, and on its ONNX export if given."""

import math
from collections import defaultdict
from typing import Annotated

from typer import Option

import ptq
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
    "deployed": "Lockstep as deployed",
    "operators": "Optimized operators",
    "end-to-end": "End to end as deployed",
    "iree": "Lockstep on IREE's CPU backend",
    "iree-end-to-end": "End to end on IREE's CPU backend",
    "read-back": "Tensors read back",
    "loaded": "Tensors as transformers loads them",
    "consumer": "The consumer's own code",
}
_MOST_FAILURES = 20


def text(result: Result) -> str:
    rows = [["Check", "Passed", "Worst error", "Tolerance"]]
    for check, label in _CHECKS.items():
        if records := [record for record in result["layers"] if record["check"] == check]:
            worst = max(records, key=lambda r: (not r["ok"], r["error"] / (r["tolerance"] or 1)))
            passed = f"{sum(record['ok'] for record in records)} of {len(records)}"
            rows.append([label, passed, f"{worst['error']:.1e}", f"{worst['tolerance']:.1e}"])
    tensors_only = result.get("format", "onnx") != "onnx"
    lines = (
        [tables.table(rows)]
        if tensors_only
        else [tables.table(rows), tables.table(_graph_rows(result) + tables.kernels(result))]
    )
    for skip in result["skipped_checks"]:
        lines.append(f"SKIPPED {skip['count']} ({skip['check']}): {skip['reason']}")
    failed = [record for record in result["layers"] if not record["ok"]]
    for record in failed[:_MOST_FAILURES]:
        measured = f"error {record['error']:.2g}, tolerance {record['tolerance']:.2g}"
        details = [record["detail"], measured if math.isfinite(record["error"]) else ""]
        lines.append(
            f"FAILED {record['name']} ({record['check']}): {'; '.join(filter(None, details))}"
        )
    if failed:
        lines.append(f"Not equivalent: {len(failed)} checks failed.")
    elif not tensors_only:
        export = "the ONNX graph" if result["onnx"] else result.get("exported")
        lines.append(f"Equivalent: QDQ{f', QOp and {export}' if export else ' and QOp'} agree.")
    return "\n".join(lines)


def _graph_rows(result: Result) -> list[list[str]]:
    """Table rows for an ONNX file's inputs, and for the kernels that IREE compiled it to."""
    shapes = (result["shapes"] or {}).items()
    rows = [["Input", f"{name} [{', '.join(map(str, shape))}]"] for name, shape in shapes]
    if result["conditions"]:
        rows.append(["Runs only if", ", ".join(result["conditions"])])
    if iree := result["iree"]:
        kinds = [kind for kind in ("fp8", "int8") if iree[f"{kind}_kernels"]] or ["fp8"]
        counts = (f"{iree[f'{kind}_kernels']} use {kind.upper()}" for kind in kinds)
        reached = f"{iree['layers'] - len(iree['missed'])} of {iree['layers']} quantized layers"
        kernels = f"of {iree['kernels']} kernels, {' and '.join(counts)} matrix instructions"
        rows += [[f"IREE for {iree['gpu']}", kernels], ["On those kernels", reached]]
        by_reason = defaultdict(list)
        for name, reason in iree["missed"].items():
            by_reason[reason].append(name)
        rows += [["Not on them", f"{', '.join(names)}: {why}"] for why, names in by_reason.items()]
    elif any(r["check"] == "target" and r["detail"] == "iree" for r in result["layers"]):
        failed = any(record["check"] == "iree" for record in result["layers"])
        rows.append(["IREE", "failed" if failed else "not run"])
    return rows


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

    if exported is not None:
        from ptq.export.exported import format_of, verify_exported

        if onnx is not None:
            raise PtqError("give either --onnx or --exported")
        format_of(exported)
    model = opening.open_checkpoint(folder, opening.streaming_if(onnx is None, shared.model))
    batches = opening.check_batches(model, folder, shared)
    verdict = ptq.verify(model, batches, onnx, provider=provider)
    if exported is not None:
        verdict += verify_exported(model, batches, exported)
    fields = results.verdict_fields(folder, model, verdict, onnx)
    return fields | {"exported": exported and str(exported)}
