"""The entries of quant_params.json for attention: one for each operand, under its module's name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained, listing
from ptq.layers.attention import CalibratedAttention, QuantAttention, quant_attentions
from ptq.layers.records import AttentionLayout, QuantizedAttention
from ptq.numerics.formats import FORMATS
from ptq.recipe.settings import AttentionSpec

_OPERANDS = {"out_q": "q", "out_k": "k", "out_v": "v", "output_softmax_quant": "p"}
_KEYS = {"act_scale", "act_scale_shape", "act_zp", "act_zp_shape", "act_zp_dtype"}
_FORMATS: dict[str, Any] = {str(FORMATS[name].dtype): name for name in ("e4m3fnuz", "e4m3fn")}


def attention_entries(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {
        f"{name}.{ending}".lstrip("."): {
            "act_scale": attention.scale(operand).item(),
            "act_scale_shape": [],
            "act_zp": 0.0,
            "act_zp_shape": [],
            "act_zp_dtype": str(attention.scheme.format.dtype),
        }
        for name, attention in quant_attentions(model).items()
        for ending, operand in _OPERANDS.items()
    }


def is_attention_entry(name: str, entry: Any) -> bool:
    """A layer may have such a name too, and then has a layer's keys."""
    is_layer = isinstance(entry, Mapping) and "weight_scale" in entry
    return name.rpartition(".")[2] in _OPERANDS and not is_layer


def read_attention(
    model: nn.Module, entries: Mapping[str, Any]
) -> tuple[CalibratedAttention | None, dict[str, str]]:
    """The attention that the entries describe, and the reason for each that cannot be honoured."""
    by_module = defaultdict[str, dict[str, Any]](dict)
    for name, entry in entries.items():
        if is_attention_entry(name, entry):
            by_module[name.rpartition(".")[0]][name] = entry
    spec, modules, refused = None, {}, dict[str, str]()
    for name, own in by_module.items():
        try:
            format, scales = _scales(_module(model, name), own)
            spec = spec or AttentionSpec(format=format, centre=False)
            if format != spec.format:
                raise PtqError(f"it is in {format}, and other attention in {spec.format}")
            modules[name] = QuantAttention(spec, AttentionLayout(), scales)
        except PtqError as error:
            refused |= dict.fromkeys(own, str(error))
    if spec is None:
        return None, refused
    layouts = {name: module.layout for name, module in modules.items()}
    return CalibratedAttention(QuantizedAttention(spec=spec, modules=layouts), modules), refused


def _module(model: nn.Module, name: str) -> nn.Module:
    with explained("the model has no such module", AttributeError):
        return model.get_submodule(name)


def _scales(module: nn.Module, entries: Mapping[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The format and the scales of one module."""
    scales, formats = {}, set()
    device = next((tensor.device for tensor in module.parameters()), None)
    for name, entry in entries.items():
        if not isinstance(entry, Mapping) or not entry.keys() <= _KEYS:
            raise PtqError(f"an attention entry is a mapping of {listing(sorted(_KEYS))}")
        with explained("act_scale and act_zp have to be single numbers"):
            scale, zero = (
                torch.tensor(value, dtype=torch.float32, device=device).reshape(())
                for value in (entry.get("act_scale"), entry.get("act_zp", 0))
            )
        if not (scale > 0 and scale.isfinite() and zero == 0):
            raise PtqError("act_scale has to be positive and finite, and act_zp 0")
        if (dtype := str(entry.get("act_zp_dtype"))) not in _FORMATS:
            raise PtqError(f"act_zp_dtype is {dtype}; expected one of {', '.join(_FORMATS)}")
        scales[f"{_OPERANDS[name.rpartition('.')[2]]}_scale"] = scale
        formats.add(_FORMATS[dtype])
    if len(formats) > 1 or not {"q_scale", "k_scale", "v_scale"} <= scales.keys():
        raise PtqError("attention needs all of out_q, out_k and out_v, in one format")
    # Without data, only a call of scaled_dot_product_attention is sure to be attention.
    if getattr(getattr(module, "config", None), "_attn_implementation", "sdpa") != "sdpa":
        raise PtqError('attention is imported only with attn_implementation="sdpa"')
    format = formats.pop()
    # Brevitas may leave the probabilities out. They then get their whole range.
    return format, {"p_scale": scale.new_ones(()) / FORMATS[format].largest} | scales
