"""`ptq calibrate`: quantize a float model on some data, and write a checkpoint."""

from ptq.commands import options as o
from ptq.commands import quantizing, tables
from ptq.commands.harness import Result


def text(result: Result) -> str:
    written = " that the model wrote" * result["own_samples"]["are_the_data"]
    return tables.table(
        [
            *quantizing.rows(result),
            ["From float", tables.distance(result["distance"]) + written],
            *tables.spread(result["distance"]),
            ["Ceiling", f"met: {result['limit']}" if result["limit"] else "none (see quality)"],
            ["Checkpoint", result["checkpoint"]],
            ["Next", result["next"]],
        ]
    )


@o.command(text, o.MODEL, o.DATA_OR_OWN, o.OWN_SAMPLES, o.STREAMING, on_ranks=True)
def main(
    shared: o.Shared,
    target: o.TargetName = None,
    bits: o.Bits = None,
    recipe: o.RecipeName = None,
    changes: o.Changes = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Quantize a model, and write a checkpoint. Exits 1 if no repair makes it good enough."""
    return quantizing.run(shared, quantizing.Job(recipe, changes, target, bits, out, overwrite))
