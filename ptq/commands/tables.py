"""The pieces of text that several commands print."""

from collections import defaultdict
from collections.abc import Sequence

from ptq.commands.harness import Result
from ptq.errors import listing
from ptq.progress import samples_in_words

_METRICS = {
    "kl": ("KL from float", ".4g"),
    "top1_agreement": ("Top-1 agreement", ".2%"),
    "perplexity": ("Perplexity", ".2f"),
    "float_perplexity": ("Float perplexity", ".2f"),
    "accuracy": ("Accuracy", ".2%"),
    "float_accuracy": ("Float accuracy", ".2%"),
    "span_agreement": ("Same answer as float", ".2%"),
    "exact_match": ("Exact match", ".2%"),
    "float_exact_match": ("Float exact match", ".2%"),
    "answer_f1": ("Answer F1", ".2%"),
    "float_answer_f1": ("Float answer F1", ".2%"),
    "entity_agreement": ("Entity F1 against float", ".2%"),
    "entity_f1": ("Entity F1", ".2%"),
    "float_entity_f1": ("Float entity F1", ".2%"),
    "score_error": ("Score error, RMS", ".3g"),
    "relative_score_error": ("In standard deviations", ".3g"),
    "rank_correlation": ("Rank correlation", ".4f"),
    "embedding_cosine": ("Embedding cosine", ".5f"),
    "cosine": ("Cosine", ".5f"),
    "sqnr_db": ("SQNR in dB", ".1f"),
}
# The metrics that sum a distance up in one line, in the words for that.
_IN_A_LINE = {
    "kl": "KL {:.3g}",
    "top1_agreement": "top-1 agreement {:.1%}",
    "span_agreement": "the same answer in {:.1%}",
    "entity_agreement": "entity F1 {:.1%} against float's",
    "score_error": "score error {:.3g}",
    "rank_correlation": "rank correlation {:.4f}",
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
    if types := result["types"]:
        rows.append(["Types", ", ".join(f"{share:.0%} {name}" for name, share in types.items())])
    by_reason = defaultdict(list)
    for layer in result["skipped"]:
        by_reason[layer["reason"]].append(layer["name"])
    if attention := result.get("attention"):
        count, floats = len(attention["modules"]), attention["in_float"]
        rows.append(["Attention", f"{count} of {count + len(floats)} in {attention['format']}"])
        for name, reason in floats.items():
            by_reason[reason].append(f"the attention of {name}")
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
    parts = [text.format(found[k]) for k, text in _IN_A_LINE.items() if found.get(k) is not None]
    counted = samples_in_words(int(found["samples"]), int(found.get("own_samples", 0)))
    return f"{', '.join(parts) or 'not finite'}, on {counted}"


def spread(found: Result | None) -> list[list[str]]:
    """Table rows with the main metric's interval, and its worst samples."""
    key = next((key for key in _IN_A_LINE if found and key in found["worst"]), "")
    if found is None or key not in found["intervals"]:
        return []
    label, style = _METRICS[key]
    ends = " to ".join(format(end, style) for end in found["intervals"][key])
    worst = ", ".join(format(value, style) for _, value in found["worst"][key])
    return [["95% interval", f"{label} {ends}"], ["Worst samples", worst]]


def metrics(result: Result) -> str:
    rows = [["Metric", "Value", "95% interval", "Worst samples"]]
    for key, (label, style) in _METRICS.items():
        if result[key] is not None:
            ends = (format(end, style) for end in result["intervals"].get(key, ()))
            worst = (format(value, style) for _, value in result["worst"].get(key, ()))
            rows.append([label, format(result[key], style), " to ".join(ends), ", ".join(worst)])
    return table(rows)
