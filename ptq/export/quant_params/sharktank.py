"""What sharktank cannot take from a quant_params.json, or takes otherwise than it is meant.

Read in amdsharktank 3.9.0: models/punet/tools/import_brevitas_dataset.py and ops/qlinear_impls.py.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch

from ptq.errors import PtqError, listing, warn
from ptq.layers import QuantLayer, parts_of
from ptq.recipe.patterns import matches

# The layers of its UNet whose input is [batch, channels]. Its quantized matmul adds an axis to
# such a layer's output, and the UNet then fails.
_FLAT_INPUTS = ("time_embedding.*", "add_embedding.*", "*.time_emb_proj")


def require_biases_in_range(layers: Mapping[str, QuantLayer]) -> None:
    """Refuse a bias that would become infinite, or wrap around, in sharktank's importer.

    It stores `bias / (input_scale * weight_scale)`, in int32 for INT8 and in float16 for FP8, and
    does not saturate.
    """
    excess = {name: _bias_excess(layer) for name, layer in layers.items()}
    if names := [name for name in layers if excess[name] > 1]:
        margin = max(
            layers[name].record.inputs.margin + math.ceil(math.log2(excess[name])) for name in names
        )
        raise PtqError(
            f"the bias of {listing(names, 3)} would overflow in sharktank, which divides it by "
            "both scales and keeps it in float16 (int32 for INT8). Calibrate again with "
            f"`inputs: {{margin: {margin}}}` in the recipe or in an override, which makes the "
            "input scale larger, or `exclude` those layers."
        )


def _bias_excess(layer: QuantLayer) -> float:
    """The largest scaled bias, as a multiple of the largest value that sharktank can store."""
    parts = parts_of(layer)
    if parts.bias is None or parts.inputs.scale is None:
        return 0.0
    integer = parts.weight.scheme.format.is_integer
    largest = torch.iinfo(torch.int32).max if integer else torch.finfo(torch.float16).max
    bias, scale = parts.bias.cpu().double(), parts.weight.scale.cpu().double()
    return (bias / (scale * parts.inputs.scale.item())).abs().max().item() / largest


def require_read_rightly(layers: Mapping[str, QuantLayer]) -> None:
    """Refuse what sharktank would load without a word, and then compute wrongly."""
    for reason, names in _by_reason(layers, _misreadings).items():
        raise PtqError(
            f"sharktank would compute {listing(names, 3)} wrongly: it {reason}. Change that in "
            "the recipe, `exclude` those layers, or choose another format."
        )


def warn_of_failures(layers: Mapping[str, QuantLayer]) -> None:
    """On these sharktank stops with an error. The export is right, and `ptq import` reads it."""
    for reason, names in _by_reason(layers, _failures).items():
        warn(f"sharktank will fail on this export: it {reason} ({listing(names, 3)})")


def _by_reason(
    layers: Mapping[str, QuantLayer], reasons: Callable[[str, QuantLayer], Iterator[str]]
) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, layer in layers.items():
        for reason in reasons(name, layer):
            found[reason].append(name)
    return found


def _failures(name: str, layer: QuantLayer) -> Iterator[str]:
    if any(matches(pattern, [name]) for pattern in _FLAT_INPUTS):
        yield f"needs these layers in float, by `exclude: {json.dumps(_FLAT_INPUTS)}`"
    if layer.record.weights.format.startswith("e5m2"):
        yield "has no matmul for e5m2"


def _misreadings(name: str, layer: QuantLayer) -> Iterator[str]:
    parts = parts_of(layer)
    is_fp8 = not parts.weight.scheme.format.is_integer
    if layer.geometry.transposed:
        yield "takes every weight as [out, in], where these are [in, out]"
    if parts.outputs is not None:
        yield "does not round a layer's output with its output_scale"
    if name.endswith((".to_qkv", ".to_kv")) and is_fp8 and parts.bias is not None:
        yield "loses the bias of a fused FP8 projection"
    if name.endswith(("out_q", "out_k", "out_v")):
        yield "takes layers with these names for the quantizers of an attention"
