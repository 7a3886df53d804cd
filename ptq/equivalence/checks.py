"""The checks that need no export: QDQ and QOp in every layer, and every row of each embedding."""

from torch import nn

from ptq.equivalence.per_layer import check_layers
from ptq.equivalence.tables import check_tables
from ptq.equivalence.verdict import Findings
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import Batch, Batches, collected
from ptq.execution.labels import inputs_only
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.layers import quant_layers
from ptq.progress import bar


def check_model(model: nn.Module, batches: Batches, findings: Findings) -> list[Batch]:
    """Returns the batches without their labels, for the checks of an export to use too."""
    layers, reached = quant_layers(model), set[str]()
    with inference(model), full_precision():
        if not (data := list(inputs_only(model, collected(model, batches)))):
            raise PtqError("cannot verify: there is no data")
        for batch in bar("Checking QDQ and QOp", data):
            reached |= check_layers(model, layers, batch, findings)
        if not reached:
            raise PtqError("cannot verify: the data reached no quantized layer")
        if unreached := [name for name in layers if name not in reached]:
            reason = f"the data did not reach {listing(unreached)}"
            findings.skip("qop", reason, len(unreached))
            warn(f"some layers are unchecked: {reason}")
        check_tables(model, findings)
    return data
