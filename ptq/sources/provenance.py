"""Recording which float model a quantized one came from."""

import hashlib
import os

from torch import nn

from ptq.errors import PtqError
from ptq.layers.records import Provenance
from ptq.running.batches import float_dtype_of
from ptq.running.paging import resident
from ptq.running.signature import dtype_name
from ptq.running.spool import raw_bytes


def provenance_of(model: nn.Module) -> Provenance:
    source = getattr(model, "name_or_path", None)
    if not source or not isinstance(source, str):
        source = None
    elif os.path.isdir(source):
        source = os.path.abspath(source)
    return Provenance(
        source=source,
        fingerprint=fingerprint(model),
        dtype=dtype_name(float_dtype_of(model)),
        float_bytes=size_in_bytes(model),
    )


def fingerprint(model: nn.Module) -> str:
    """SHA-256 over the model's parameters, in order."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise PtqError(
                "the model has weights with no values yet. Load or initialise them first."
            )
        with resident([parameter]):
            digest.update(raw_bytes(parameter))
    return digest.hexdigest()


def size_in_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
