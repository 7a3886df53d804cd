"""`ptq eval`: compare a checkpoint, or its ONNX export, with the float model."""

from dataclasses import asdict, replace

import ptq
from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError


def text(result: Result) -> str:
    tokens = f", {result['tokens']:,} tokens" if result["tokens"] else ""
    subject = result["onnx"] or result["checkpoint"]
    return (
        f"{subject} against float, on {result['samples']} samples{tokens}\n{tables.metrics(result)}"
    )


@o.command(text, o.OPTIONAL_MODEL, o.DATA, o.LABELS)
def main(
    shared: o.Shared, folder: o.Checkpoint, onnx: o.Onnx = None, logits: o.Logits = None
) -> Result:
    """Compare a checkpoint, or its ONNX export, with the float model."""
    from ptq.commands import opening
    from ptq.data.samples import check_data, read_samples

    options, data = shared.model, replace(shared.data, labelled=True)
    check_data(data.data)
    if onnx is not None and not onnx.is_file():
        raise PtqError(f"the ONNX file {onnx} does not exist")
    reference = opening.open_reference(folder, options)
    model = onnx or opening.open_pair(folder, options, reference)
    processor = opening.processor_loader(reference, str(folder), options)
    samples = read_samples(reference, processor, data, data.samples)
    evaluation = ptq.evaluate(model, reference, samples.batches(reference), logits=logits)
    where = {"checkpoint": str(folder), "onnx": onnx and str(onnx), "tokens": samples.tokens()}
    return where | asdict(evaluation)
