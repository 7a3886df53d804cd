"""`ptq import`: make a checkpoint from files in the quant_params format."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.outputs import CHECKPOINT, Output


def text(result: Result) -> str:
    return tables.table([*tables.coverage(result), ["Checkpoint", result["checkpoint"]]])


@o.command(text, o.MODEL)
def main(
    shared: o.Shared,
    source: Annotated[
        Path, Argument(metavar="QUANT_PARAMS_DIR", help="Its folder, or the JSON file")
    ],
    out: o.NewCheckpoint,
    skip_unsupported: Annotated[
        bool, Option("--skip-unsupported", help="Leave in float what ptq cannot honour")
    ] = False,
    data: Annotated[
        str | None, Option(help="Example inputs, whose shapes are recorded for export")
    ] = None,
    column: o.Column = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Make a checkpoint from quant_params.json and params.safetensors."""
    from ptq.commands import opening, results
    from ptq.data import samples, sampling
    from ptq.execution import batches, signature
    from ptq.export.quant_params.importing import import_quant_params
    from ptq.layers.records import amend_record

    options = shared.model
    given = None if data is None else sampling.DataOptions(data, column=column, shuffle=False)
    imported = (source if source.is_dir() else source.parent).glob("*params.*")
    inputs = (*opening.input_files(options, given), *imported)
    output = Output(out, CHECKPOINT, overwrite).checked(inputs)
    model = opening.open_float_model(options, given)
    import_quant_params(source, model, skip_unsupported=skip_unsupported)
    example = getattr(model, "dummy_inputs", None)
    if given is not None:
        processor = opening.processor_loader(model, getattr(model, "name_or_path", None), options)
        example = next(iter(samples.read_samples(model, processor, given, 2).batches(model)))
    if example and (given or getattr(model, "main_input_name", None) in example):
        amend_record(model, signature=signature.record_signature(model, batches.as_batch(example)))
    return results.saved(model, options, output)
