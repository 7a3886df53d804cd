"""Reading and writing a GGUF file through the `gguf` package, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ptq.errors import explained
from ptq.export.gguf.weights import in_parts
from ptq.progress import bar

_ARCHITECTURE = "general.architecture"
_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


class Entry(NamedTuple):
    """A tensor to write."""

    name: str
    shape: tuple[int, ...]
    type: str
    """As ggml spells it, in either case: q4_k, F32."""
    read: Callable[[], Tensor]
    """Its bytes."""


def opened(path: Path) -> gguf.GGUFReader:
    with explained(f"cannot read {path} as a GGUF file"):
        return gguf.GGUFReader(path)


def keys_of(file: gguf.GGUFReader) -> dict[str, gguf.GGUFValue]:
    with explained("cannot read the template's keys"):
        return {
            name: gguf.GGUFValue(field.contents(), *field.types[:2])
            for name, field in file.fields.items()
            if not name.startswith("GGUF.")  # the reader's names for the file's header
        }


def shape_of(tensor: Any) -> tuple[int, ...]:
    """In torch's order, which is the reverse of ggml's."""
    return tuple(tensor.shape.tolist()[::-1])


def decoded(tensor: Any) -> Iterator[Tensor]:
    """A tensor in float32, as the `gguf` package decodes it: some rows at a time."""
    *outer, width = shape_of(tensor)
    rows = tensor.data.reshape(prod(outer), -1)
    for some in in_parts(torch.arange(len(rows)), width):
        with explained(f"cannot decode {tensor.name}"):
            values = gguf.dequantize(rows[some.numpy()], tensor.tensor_type)
        yield torch.from_numpy(values)


def write(path: Path, keys: Mapping[str, Any], entries: Sequence[Entry]) -> None:
    """`keys` has `gguf.GGUFValue`s, or Python values for the usual types."""
    typed = {
        name: each if isinstance(each, gguf.GGUFValue) else gguf.GGUFValue(each, _TYPES[type(each)])
        for name, each in keys.items()
    }
    writer = gguf.GGUFWriter(path, typed.pop(_ARCHITECTURE).value)
    try:
        for name, each in typed.items():
            writer.add_key_value(name, each.value, each.type, each.sub_type)
        for entry in entries:
            kind = gguf.GGMLQuantizationType[entry.type.upper()]
            shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
            writer.add_tensor_info(entry.name, shape, np.dtype("uint8"), prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in bar("Writing", entries):
            writer.write_tensor_data(entry.read().numpy())
    finally:
        writer.close()
