"""Recognizing a layer in a graph: a product with a constant weight, and what follows it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import Tensor

from ptq.layers.geometry import Geometry
from ptq.models.graphs.editing import only_reader

Floats = Callable[[ir.Value | None], Tensor | None]
"""Gives a value's numbers if it is a float constant, and otherwise None."""


class Found(NamedTuple):
    nodes: list[ir.Node]
    """The product, and any bias or BatchNorm after it that the layer takes over."""
    geometry: Geometry
    weight: Tensor
    """As torch's float layer holds it."""
    bias: Tensor | None
    padding: Sequence[int] = ()
    """What to add to its input, in the order of ONNX's `pads`. torch pads both ends alike."""
    cropping: Sequence[int] = ()
    """Likewise what has to be cut from its output."""


def recognized(node: ir.Node, floats: Floats) -> Found | None:
    read = None if node.domain else _READERS.get(node.op_type)
    if read is None or (weight := floats(node.inputs[1])) is None or not weight.numel():
        return None
    bias = floats(given := [*node.inputs, None][2])
    if given is not None and bias is None:
        return None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    found = read(node, weight, bias, attributes)
    if found and found.bias is None and not found.geometry.spatial:
        found = _with_added_bias(found, floats)
    return _with_batch_norm(found, floats) if found and found.geometry.spatial else found


def _linear(
    node: ir.Node, weight: Tensor, bias: Tensor | None, given: dict[str, Any]
) -> Found | None:
    """A MatMul, or a Gemm."""
    if weight.dim() != 2 or given.get("transA"):
        return None
    weight = weight if given.get("transB") else weight.T
    weight = weight if given.get("alpha", 1) == 1 else weight * given["alpha"]
    if bias is not None:
        if bias.dim() == 2 and len(bias) > 1:  # it differs from row to row
            return None
        bias = bias.flatten().expand(len(weight)) * given.get("beta", 1)
    return Found([node], Geometry(op="linear", shape=tuple(weight.shape)), weight, bias)


def _convolution(
    node: ir.Node, weight: Tensor, bias: Tensor | None, given: dict[str, Any]
) -> Found | None:
    spatial, groups = weight.dim() - 2, given.get("group", 1)
    stride, dilation = (tuple(given.get(key, [1] * spatial)) for key in ("strides", "dilations"))
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    extra = given.get("output_padding", [0] * spatial)
    pads = _pads(node, given, stride, spans)
    if pads is None or spatial > 3:
        return None
    even = [*map(min, pads[:spatial], pads[spatial:])]
    rest = [amount - both for amount, both in zip(pads, even * 2, strict=True)]
    common: dict[str, Any] = {"stride": stride, "dilation": dilation, "groups": groups}
    if node.op_type == "Conv":
        padding = tuple((amount, amount) for amount in even)
        geometry = Geometry(
            op=f"conv{spatial}d", shape=tuple(weight.shape), padding=padding, **common
        )
        return Found([node], geometry, weight, bias, padding=rest)
    geometry = Geometry(
        op=f"conv_transpose{spatial}d",
        shape=(weight.shape[1] * groups, len(weight) // groups, *weight.shape[2:]),
        padding=((0, 0),) * spatial,
        cropping=tuple((both, both - more) for both, more in zip(even, extra, strict=True)),
        **common,
    )
    return Found([node], geometry, weight, bias, cropping=rest)


def _pads(
    node: Any, given: dict[str, Any], stride: Sequence[int], spans: list[int]
) -> list[int] | None:
    """A convolution's padding as numbers. None if that depends on sizes which are not fixed."""
    mode, wanted = given.get("auto_pad", ""), given.get("output_shape", ())[-len(spans) :]
    if not (wanted or mode.startswith("SAME")):
        return list(given.get("pads", [0, 0] * len(spans)))
    sizes, totals = list(node.inputs[0].shape or [None] * (2 + len(spans)))[2:], []
    for axis, (size, step, span) in enumerate(zip(sizes, stride, spans, strict=True)):
        needs_size = wanted or (node.op_type == "Conv" and step > 1)
        if (needs_size and not isinstance(size, int)) or any(given.get("output_padding", ())):
            return None
        if node.op_type == "Conv":
            totals.append(max(0, span - (size % step or step if needs_size else 1)))
        else:
            totals.append(span - step + (size * step - wanted[axis] if wanted else 0))
    if min(totals) < 0:
        return None
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _with_added_bias(found: Found, floats: Floats) -> Found:
    (product,), outputs = found.nodes, len(found.weight)
    if add := only_reader(product, "Add"):
        bias = floats(next(value for value in add.inputs if value is not product.outputs[0]))
        rank = len(product.outputs[0].shape or [outputs])
        if (
            bias is not None
            and bias.shape[-1:] == (bias.numel(),) == (outputs,)
            and bias.dim() <= rank
        ):
            return found._replace(nodes=[product, add], bias=bias.flatten())
    return found


def _with_batch_norm(found: Found, floats: Floats) -> Found:
    """Most exporters merge the two, and ONNX Runtime does where they have not."""
    norm, geometry = only_reader(found.nodes[0], "BatchNormalization"), found.geometry
    parts: Any = [floats(value) for value in norm.inputs[1:]] if norm else [None]
    if not norm or any(part is None for part in parts) or norm.attributes.get_int("training_mode"):
        return found
    gain, shift, mean, variance = (part.double() for part in parts)
    gain = gain * (variance + norm.attributes.get_float("epsilon", 1e-5)).rsqrt()
    weight = geometry.stock_layout(geometry.stock_layout(found.weight) * geometry.on_rows(gain))
    bias = ((0 if found.bias is None else found.bias) - mean) * gain + shift
    return found._replace(nodes=[*found.nodes, norm], weight=weight.float(), bias=bias.float())


_READERS = {"MatMul": _linear, "Gemm": _linear, "Conv": _convolution, "ConvTranspose": _convolution}
