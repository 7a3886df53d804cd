"""Putting quantized layers into a model, and finding them again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import require_module
from ptq.execution.patching import patched
from ptq.execution.placement import inherit_placement
from ptq.layers.attention import products_replaced, quant_attentions
from ptq.layers.base import QuantLayer, QuantModule, parts_of
from ptq.layers.conv import QuantConv, QuantConv1d, QuantConv2d, QuantConvTranspose
from ptq.layers.embedding import QuantEmbedding, quant_embeddings
from ptq.layers.guards import already_tied, refuse_resizing, refuse_save_pretrained
from ptq.layers.linear import QuantLinear
from ptq.layers.records import LayerRecord, record_of

Model = TypeVar("Model", bound=nn.Module)
_PUBLIC_CLASSES = {cls._op: cls for cls in (QuantLinear, QuantConv1d, QuantConv2d)}


def build_layer(
    record: LayerRecord, tensors: Mapping[str, Tensor | None], dtype: torch.dtype
) -> QuantLayer:
    other = QuantConvTranspose if record.geometry.cropping else QuantConv
    return _PUBLIC_CLASSES.get(record.geometry.op, other)(record, tensors, dtype)


def swap_layers(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Replace modules under every name that they go by."""
    for parent in list(model.modules()) if replacements else ():
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child].train(child.training)
                inherit_placement(replacements[child], child)
        if isinstance(parent, QuantEmbedding) and parent.holder is not None:
            new = replacements.get(parent.holder)
            vars(parent)["holder"] = new if isinstance(new, QuantLayer) else parent.holder
        # Turn off torch's fused encoder path, which reads its layers' weights without calling them.
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False
    for module in (m for m in model.modules() if hasattr(type(m), "save_pretrained")):
        _guard(module)


def _guard(model: nn.Module) -> None:
    """Replace the methods of a transformers or diffusers model that its quantized layers break."""
    quantized = [module for module in model.modules() if isinstance(module, QuantModule)]
    tables = [module for module in quantized if isinstance(module, QuantEmbedding)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    # Plain functions on this one instance, and not bound ones, so that copying and pickling work.
    for name, method, wanted in (
        ("save_pretrained", refuse_save_pretrained, quantized),
        ("tie_weights", already_tied, any(table.holder for table in tables)),
        ("resize_token_embeddings", refuse_resizing, tables or head in quantized),
    ):
        if wanted and hasattr(type(model), name):
            vars(model)[name] = method
        elif vars(model).get(name) is method:
            del vars(model)[name]


@contextmanager
def swapped(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Swap the layers on entry. They stay swapped, unless the `with` block raises."""
    try:
        swap_layers(model, replacements)
        yield
    except BaseException:
        swap_layers(model, {new: old for old, new in replacements.items()})
        raise


def float_originals(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each layer that was converted for training, the plain layer with the same weights."""
    converted: list[Any] = [m for m in model.modules() if hasattr(type(m), "float_layer")]
    return {module: module.float_layer() for module in converted}


def quant_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """The model's quantized layers, each under its first name. Raises if nothing is quantized."""
    require_module(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantLayer)}
    if not (layers or record_of(model).kv_cache or quant_embeddings(model)):
        raise PtqError("the model has no quantized layers. Call ptq.quantize or ptq.load first.")
    return layers


def forwards_replaced(
    layers: Mapping[str, QuantLayer], forward: Callable[[str, QuantLayer, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """While this is open, calling a layer calls `forward` with its name, itself and its input."""

    def bound(name: str, input: Tensor, qop: bool | None = None) -> Tensor:
        return forward(name, layers[name], input)

    return patched("forward", [(layer, partial(bound, name)) for name, layer in layers.items()])


def set_mode(model: Model, mode: str, *, fast_accum: bool = False) -> Model:
    """Make every quantized layer run as `"qdq"` (fake quantization) or `"qop"` (real codes).

    `fast_accum` lets FP8 hardware sum with fewer bits, which is faster and less exact.
    """
    if mode not in ("qdq", "qop"):
        raise PtqError(f"the mode is 'qdq' or 'qop', not {mode!r}")
    for layer in quant_layers(model).values():
        layer.qop, layer.fast_accum = mode == "qop", fast_accum
    for attention in quant_attentions(model).values():
        attention.qop = mode == "qop"
    return model


@contextmanager
def inputs_unrounded(model: nn.Module) -> Iterator[None]:
    """Let the model round only its weights, so that no flipped rounding can hide an error."""

    def unrounded(_: str, layer: QuantLayer, x: Tensor) -> Tensor:
        own = parts_of(layer)
        smoothed = own.inputs.transform(x.float(), own.inputs.spatial)
        return own.unrounded_output(smoothed).to(layer.float_dtype)

    matmuls = products_replaced(model, lambda *given: torch.bmm(*given[-2:]))
    with forwards_replaced(quant_layers(model), unrounded), matmuls:
        yield
