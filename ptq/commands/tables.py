"""The pieces of text that several commands print."""

from collections import defaultdict
from collections.abc import Sequence

from ptq.commands.harness import Result
from ptq.errors import listing

_METRICS = {
    "kl": ("KL from float", ".4g"),
    "top1_agreement": ("Top-1 agreement", ".2%"),
    "perplexity": ("Perplexity", ".2f"),
    "float_perplexity": ("Float perplexity", ".2f"),
    "accuracy": ("Accuracy", ".2%"),
    "float_accuracy": ("Float accuracy", ".2%"),
    "embedding_cosine": ("Embedding cosine", ".5f"),
    "cosine": ("Cosine", ".5f"),
    "sqnr_db": ("SQNR in dB", ".1f"),
}
_BRIEF = {
    "kl": "KL {:.3g}",
    "top1_agreement": "top-1 agreement {:.1%}",
    "embedding_cosine": "embedding cosine {:.5f}",
    "sqnr_db": "SQNR {:.1f} dB",
    "cosine": "cosine {:.4f}",
}


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def size(count: int) -> str:
    unit, name = next((u for u in ((1e9, "GB"), (1e6, "MB")) if count >= u[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


def coverage(result: Result, verb: str = "Quantized", most: int = 3) -> list[list[str]]:
    """Table rows for what was quantized. Each reason for float names at most `most` layers."""
    share = f"{result['weights_share']:.1%} of the weights"
    rows = [[verb, f"{result['layers_quantized']} layers, {share}"]]
    rows.append(["Bits per weight", f"{result['bits_per_weight']:.2f} in those, scales included"])
    by_reason = defaultdict(list)
    for layer in result["skipped"]:
        by_reason[layer["reason"]].append(layer["name"])
    rows += [["In float", f"{listing(names, most)}: {why}"] for why, names in by_reason.items()]
    if folding := result.get("folding"):
        counts = f"{folding['folded']} of {folding['folded'] + folding['explicit']} multipliers"
        norms = f", and {folding['batchnorms']} BatchNorms" if folding["batchnorms"] else ""
        rows.append(["Folded", counts + norms])
    if before := result.get("float_bytes"):
        rows.append(["Size", f"{size(before)} -> {size(result['quantized_bytes'])}"])
    return rows + ([["In vLLM", gpus(result["gpus"])]] if result.get("gpus") else [])


def gpus(counts: Sequence[int]) -> str:
    *fewer, most = map(str, counts)
    return f"can be split over {', '.join(fewer)} or {most} GPUs" if fewer else "runs on 1 GPU only"


def kernels(result: Result) -> list[list[str]]:
    paths = result["kernels"]
    return [["QOp kernel", f"{p['kernel']} in {p['layers']} layers: {p['reason']}"] for p in paths]


def distance(found: Result | None) -> str:
    """One line that sums up an evaluation, or the figures that a checkpoint records of one."""
    if found is None:
        return "not measured"
    parts = [text.format(found[key]) for key, text in _BRIEF.items() if found.get(key) is not None]
    total, own = int(found["samples"]), int(found.get("own_samples") or 0)
    counts = {"held-out samples": total - own, "of calibration's own samples": own}
    samples = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    return f"{', '.join(parts) or 'not finite'}, on {samples}"


def metrics(result: Result) -> str:
    rows = [["Metric", "Value", "95% interval"]]
    for key, (label, style) in _METRICS.items():
        if result[key] is not None:
            ends = (format(end, style) for end in result["intervals"].get(key, ()))
            rows.append([label, format(result[key], style), " to ".join(ends)])
    return table(rows)
