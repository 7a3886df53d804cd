"""Reading one entry of quant_params.json, the format that Brevitas writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError, explained, listing
from ptq.layers.geometry import Geometry
from ptq.layers.records import LayerRecord
from ptq.numerics.codes import FORMAT_OF_DTYPE, encode
from ptq.numerics.formats import FORMATS
from ptq.recipe import InputSpec, WeightSpec

ENTRIES_FILE, WEIGHTS_FILE = "quant_params.json", "params.safetensors"

_VALUES = (
    "smoothquant_mul",
    "input_scale",
    "input_zp",
    "weight_scale",
    "weight_zp",
    "output_scale",
    "output_zp",
)
_KEYS = {*_VALUES, *(f"{key}_shape" for key in _VALUES)} | {
    f"{side}_zp_dtype" for side in ("input", "weight", "output")
}


def read_multiplier(geometry: Geometry, entry: Mapping[str, Any]) -> Tensor:
    mul = _value(entry, "smoothquant_mul", geometry)
    if not mul.isfinite().all():
        raise PtqError("smoothquant_mul holds NaN or infinity")
    return mul


def read_entry(
    geometry: Geometry, weight: Tensor, entry: Mapping[str, Any]
) -> tuple[LayerRecord, dict[str, Tensor | None]]:
    """An entry's layer record, and all the layer's tensors except the bias.

    `weight` has to be smoothed already, in float32 and in ptq's layout.
    """
    values = _values(entry, geometry)
    name = _format(entry, "input_zp_dtype")
    if not weight.isfinite().all():
        raise PtqError("the layer's weight holds NaN or infinity")
    values = {key: value.to(weight.device) for key, value in values.items()}

    scale, zero_point = values["weight_scale"], values.get("weight_zp")
    scaled = weight / geometry.on_rows(scale)
    if zero_point is None or not zero_point.any():
        zero_point = None
    elif name != "int8" or not torch.equal(zero_point, zero_point.round().clamp(-128, 127)):
        raise PtqError("weight_zp has to be 0 for FP8, and whole numbers from -128 to 127 for int8")
    else:
        scale, zero_point = (t.clone() for t in torch.broadcast_tensors(scale, zero_point))
        scaled = scaled.round() + geometry.on_rows(zero_point)
        zero_point = zero_point.to(torch.int8)

    output_format = None
    if "output_scale" in values:
        output_format = _format(entry, "output_zp_dtype") if "output_zp_dtype" in entry else name
    record = LayerRecord(
        geometry=geometry,
        weights=WeightSpec(format=name, granularity="channel" if scale.dim() else "tensor"),
        inputs=InputSpec(format=name),
        output_format=output_format,
    )
    tensors = {
        "weight_codes": encode(scaled, FORMATS[name]).contiguous(),
        "weight_scale": scale,
        "weight_zero_point": zero_point,
        "input_mul": values.get("smoothquant_mul"),
        "input_scale": values["input_scale"],
        "output_scale": values.get("output_scale"),
    }
    return record, tensors


def _values(entry: Mapping[str, Any], geometry: Geometry) -> dict[str, Tensor]:
    """The entry's numbers as float32 vectors or scalars, checked against the layer's sizes."""
    if not isinstance(entry, Mapping):
        raise PtqError(f"a quant_params entry is a mapping, not {type(entry).__name__}")
    if unknown := sorted(str(key) for key in entry if key not in _KEYS):
        raise PtqError(f"the entry has keys that a layer cannot honour: {listing(unknown)}")
    if missing := [key for key in ("input_scale", "weight_scale") if entry.get(key) is None]:
        raise PtqError(f"the entry has no {' and no '.join(missing)}, so it quantizes nothing")
    return {key: _value(entry, key, geometry) for key in _VALUES if entry.get(key) is not None}


def _value(entry: Mapping[str, Any], key: str, geometry: Geometry) -> Tensor:
    with explained(f"{key} is not a number or a list of numbers"):
        value = torch.as_tensor(entry[key]).detach().to(torch.float32, copy=True).flatten()
        shape = [int(size) for size in entry.get(f"{key}_shape", ())]
    sizes = {1, geometry.shape[0]} if key.startswith("weight") else {1}
    if key == "smoothquant_mul":
        sizes = {geometry.in_channels}
    if len(value) not in sizes:
        raise PtqError(f"{key} has {len(value)} values; this layer takes {max(sizes)}")
    if key.startswith("weight") and any(size != 1 for size in shape[1:]):
        raise PtqError(f"{key}_shape is {shape}; only one value per output channel is supported")
    if key in ("input_zp", "output_zp") and value.any():
        raise PtqError(f"{key} is {value.item():g}; only a zero point of 0 is supported")
    return value if len(value) > 1 or key == "smoothquant_mul" else value.reshape(())


def _format(entry: Mapping[str, Any], key: str) -> Any:
    known = {str(dtype): fmt.name for dtype, fmt in FORMAT_OF_DTYPE.items()}
    if str(entry.get(key)) not in known:
        raise PtqError(f"{key} is {entry.get(key)!r}; expected one of {', '.join(known)}")
    return known[str(entry[key])]
