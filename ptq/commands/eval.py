"""`ptq eval`: compare a checkpoint, or its export, with the float model."""

from dataclasses import asdict, replace
from pathlib import Path

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError, warn

_WORD_ERROR_RATES = ("word_error_rate", "float_word_error_rate")


def text(result: Result) -> str:
    tokens = f", {result['tokens']:,} tokens" if result["tokens"] else ""
    subject = result["onnx"] or result["exported"] or result["checkpoint"]
    lines = [
        f"{subject} against float, on {result['samples']} samples{tokens}",
        tables.metrics(result),
    ]
    if result["word_error_rate"] is not None:
        rates = (result[key] for key in _WORD_ERROR_RATES)
        lines.append("Word error rate {:.2%}, and float's {:.2%}".format(*rates))
    lines += [f"Worst sample: {result['worst_start']!r}"] * bool(result["worst_start"])
    return "\n".join(lines)


@o.command(text, o.OPTIONAL_MODEL, o.DATA, o.LABELS)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    logits: o.Logits = None,
    exported: o.Exported = None,
) -> Result:
    """Compare a checkpoint, or its export, with the float model."""
    from ptq.commands import opening
    from ptq.data.inputs import Inputs
    from ptq.data.samples import check_data, read_samples
    from ptq.data.speech import word_error_rate
    from ptq.measure.evaluation import evaluate, require_finite
    from ptq.models.decoding import writes_text
    from ptq.models.processors import input_kind

    options, data = shared.model, replace(shared.data, labelled=True)
    check_data(data.data)
    if onnx is not None and not onnx.is_file():
        raise PtqError(f"the ONNX file {onnx} does not exist")
    if exported is not None:
        from ptq.export.formats import format_of

        if onnx is not None:
            raise PtqError("give either --onnx or --exported")
        format, reader = format_of(exported)
    has_graph = format.traces if exported is not None else onnx is not None
    options = opening.widened_if(has_graph, folder, options)
    reference = opening.open_reference(folder, options)
    model = onnx or opening.open_pair(folder, options, reference)
    if exported is not None and not isinstance(model, Path):
        model = reader.load(model, exported)
    processor = opening.processor_loader(reference, str(folder), options)
    samples = read_samples(reference, processor, data, data.samples)
    evaluation = evaluate(model, reference, samples.scored_batches(reference), logits=logits)
    require_finite(evaluation)
    where = {"checkpoint": str(folder), "onnx": onnx and str(onnx), "tokens": samples.tokens()}
    where["exported"] = exported and str(exported)
    rates: Result = dict.fromkeys(_WORD_ERROR_RATES)
    if input_kind(reference) == "audio" and writes_text(reference) and samples.reading.tokenizer:
        if onnx is not None or (exported and format.traces):
            warn("the word error rate is not measured for ONNX graphs")
        elif isinstance(samples, Inputs):
            rates = dict(
                zip(rates, (word_error_rate(m, samples) for m in (model, reference)), strict=True)
            )
    worst = next((each[0][0] for each in evaluation.worst.values()), None)
    is_text = worst is not None and evaluation.samples == len(samples) and samples.tokens()
    where["worst_start"] = samples.select([worst or 0]).start() if is_text else None
    return where | asdict(evaluation) | rates
