"""Each command's result as text for people. `--json` prints the same result whole."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ptq.commands.harness import Result
from ptq.errors import listing

_CHECKS = {
    "codes": "QDQ and QOp codes",
    "qdq": "QDQ against float64",
    "qop": "QOp against float64",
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
    "consumer": "The consumer's own code",
}
_METRICS = {
    "kl": ("KL from float", ".4g"),
    "top1_agreement": ("Top-1 agreement", ".2%"),
    "perplexity": ("Perplexity", ".2f"),
    "float_perplexity": ("Float perplexity", ".2f"),
    "accuracy": ("Accuracy", ".2%"),
    "float_accuracy": ("Float accuracy", ".2%"),
    "cosine": ("Cosine", ".5f"),
    "sqnr_db": ("SQNR in dB", ".1f"),
}
_MOST_FAILURES = 20


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _size(count: int) -> str:
    unit, name = next((u for u in ((1e9, "GB"), (1e6, "MB")) if count >= u[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


def _coverage(result: Result, verb: str = "Quantized", most: int = 3) -> list[list[str]]:
    share = f"{result['weights_share']:.1%} of the weights"
    rows = [[verb, f"{result['layers_quantized']} layers, {share}"]]
    by_reason = defaultdict(list)
    for layer in result["skipped"]:
        by_reason[layer["reason"]].append(layer["name"])
    rows += [["In float", f"{listing(names, most)}: {why}"] for why, names in by_reason.items()]
    if folding := result.get("folding"):
        counts = f"{folding['folded']} of {folding['folded'] + folding['explicit']} multipliers"
        norms = f", and {folding['batchnorms']} BatchNorms" if folding["batchnorms"] else ""
        rows.append(["Folded", counts + norms])
    if before := result.get("float_bytes"):
        rows.append(["Size", f"{_size(before)} -> {_size(result['quantized_bytes'])}"])
    return rows


def _kernels(result: Result) -> list[list[str]]:
    paths = result["kernels"]
    return [["QOp kernel", f"{p['kernel']} in {p['layers']} layers: {p['reason']}"] for p in paths]


def _distance(distance: Result | None) -> str:
    if distance is None:
        return "not measured"
    parts = []
    if distance["kl"] is not None:
        parts += [f"KL {distance['kl']:.3g}", f"top-1 agreement {distance['top1_agreement']:.1%}"]
    if distance["sqnr_db"] is not None:
        parts += [f"SQNR {distance['sqnr_db']:.1f} dB", f"cosine {distance['cosine']:.4f}"]
    return f"{', '.join(parts)}, on {distance['samples']} held-out samples"


def calibration(result: Result) -> str:
    tokens = f", {result['tokens']:,} tokens" if result["tokens"] else ""
    return _table(
        [
            ["Calibrated on", f"{result['samples']} samples{tokens}"],
            *_coverage(result),
            ["From float", _distance(result["distance"])],
            ["Checkpoint", result["checkpoint"]],
        ]
    )


def imported(result: Result) -> str:
    return _table([*_coverage(result), ["Checkpoint", result["checkpoint"]]])


def _metrics(result: Result) -> str:
    rows = [["Metric", "Value", "95% interval"]]
    for key, (label, style) in _METRICS.items():
        if result[key] is not None:
            ends = (format(end, style) for end in result["intervals"].get(key, ()))
            rows.append([label, format(result[key], style), " to ".join(ends)])
    return _table(rows)


def evaluation(result: Result) -> str:
    tokens = f", {result['tokens']:,} tokens" if result["tokens"] else ""
    subject = result["onnx"] or result["checkpoint"]
    return f"{subject} against float, on {result['samples']} samples{tokens}\n{_metrics(result)}"


def tuning(result: Result) -> str:
    rows = [["Calibrated on", f"{result['samples']} samples"]]
    for place, label in (("dynamic", "Moved to dynamic"), ("float", "Moved to float")):
        names = result[f"{place}_layers"]
        some = f": {listing(names, 3)}" if names else ""
        share = f"{result[f'{place}_share']:.1%} of the recipe's weights"
        rows.append([label, f"{len(names)} layers, {share}{some}"])
    rows += [*_coverage(result), ["Checkpoint", result["checkpoint"]]]
    rows.append(["Recipe", result["recipe_file"]])
    what, key = ("KL", "max_kl") if result["max_drop"] is None else ("drop", "max_drop")
    outcome = "Within the budget:" if result["ok"] else "Budget NOT met. The closest result has"
    return (
        f"{_table(rows)}\n\n{_metrics(result['evaluation'])}\n\n"
        f"{outcome} {what} {result['measured']:.4g} against {result[key]:g}, "
        f"on {result['evaluation']['samples']} held-out samples."
    )


def finetuning(result: Result) -> str:
    kept = ["the weights rounded again"] * result["rerounded"]
    kept += [f"step {result['best_step']} of {result['train_steps']}"] * bool(result["best_step"])
    return _table(
        [
            ["Trained on", f"{result['samples']} samples"],
            ["Before", _distance(result["before"])],
            ["After", _distance(result["after"])],
            ["Kept", ", then ".join(kept) or "the model as it was"],
            ["Checkpoint", result["checkpoint"]],
        ]
    )


def _graph(result: Result) -> list[list[str]]:
    """What an ONNX file takes, and what IREE made of it."""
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


def verdict(result: Result) -> str:
    rows = [["Check", "Passed", "Worst error", "Tolerance"]]
    for check, label in _CHECKS.items():
        if records := [record for record in result["layers"] if record["check"] == check]:
            worst = max(records, key=lambda r: (not r["ok"], r["error"] / (r["tolerance"] or 1)))
            passed = f"{sum(record['ok'] for record in records)} of {len(records)}"
            rows.append([label, passed, f"{worst['error']:.1e}", f"{worst['tolerance']:.1e}"])
    tensors_only = result.get("format", "onnx") != "onnx"
    lines = (
        [_table(rows)]
        if tensors_only
        else [_table(rows), _table(_graph(result) + _kernels(result))]
    )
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
        lines.append(
            f"Equivalent: QDQ{', QOp and the ONNX graph' if result['onnx'] else ' and QOp'} agree."
        )
    return "\n".join(lines)


def export(result: Result) -> str:
    return f"{verdict(result)}\nWrote {result['out']} ({_size(result['bytes'])})."


def bench(result: Result) -> str:
    rows = [["Work", "Batch", "Mode", "Float ms", "QOp ms", "Speed-up"]]
    for row in result["timings"]:
        work = "generation, per token" if row["work"] == "generation" else row["work"]
        figures = (row[key] for key in ("float_ms", "qop_ms", "speedup"))
        cells = ["failed" if figure is None else f"{figure:.2f}" for figure in figures]
        rows.append(
            [work, str(row["batch_size"]), "compiled" if row["compiled"] else "eager", *cells]
        )
    tokens = f", {result['seq_len']} tokens" if result["seq_len"] else ""
    where = f"{result['device']}, {result['threads']} threads, {result['dtype']}{tokens}"
    return f"{_table([['Timed on', where], *_kernels(result)])}\n\n{_table(rows)}"


def report(result: Result) -> str:
    return f"Wrote {result['report']}" + ("" if result["ok"] else ". An equivalence check FAILED.")


def inspection(result: Result) -> str:
    rows = [["Layer", "Operator", "Shape", "Weights", "Inputs", "Kernel", "Alpha", "Folded into"]]
    for layer in result["layers"]:
        weights, inputs, alpha = layer["weights"], layer["inputs"], layer["alpha"]
        rows.append(
            [
                layer["name"],
                layer["op"],
                "x".join(map(str, layer["shape"])),
                f"{weights['format']} per {weights['granularity']}",
                f"{inputs['format']} per {inputs['granularity']}, {inputs['scaling']}",
                layer["kernel"],
                "none" if alpha is None else str(alpha),
                layer["folded_into"] or "",
            ]
        )
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    verb = "Quantized" if "checkpoint" in result else "Would quantize"
    source = [["Float model", result["source"]]] if result["source"] else []
    summary = source + _coverage(result, verb, most=10**6) + _kernels(result)
    return f"{_table(rows)}\n\n{_table(summary)}"


def recipes(result: Result) -> str:
    return _table([[recipe["name"], recipe["description"]] for recipe in result["recipes"]])


def recipe(result: Result) -> str:
    import yaml

    return yaml.safe_dump(result["recipe"], sort_keys=False).rstrip()
