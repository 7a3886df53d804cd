"""Running PyTorch in step with a graph.

At each exposed point PyTorch's value is compared with the graph's, and PyTorch then goes on from
the graph's. A rounding that flips on a last-bit difference cannot grow through the layers, and a
fault shows where it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, relative_l2
from ptq.execution.batches import call, map_leaves, named_inputs
from ptq.execution.padding import real_rows, token_masks
from ptq.execution.patching import left_as_it_was
from ptq.export.onnx.checks.routing import ExpertRows, Routing, ties_shaken
from ptq.export.onnx.graph import Call, Graph, Site, graph_outputs
from ptq.export.onnx.probes.calls import Probe
from ptq.layers import QuantLayer, parts_of
from ptq.layers.attention import QuantAttention, products_replaced
from ptq.layers.parts import Parts
from ptq.layers.swap import forwards_replaced
from ptq.models.kv_cache import roundings_replaced
from ptq.numerics.codes import decode, encode
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scheme
from ptq.operators.conv import padded

Distance = Callable[[Tensor, Tensor], float]
_Follow = Callable[[Call, Site, Tensor], Tensor]

# The noise floor is how far PyTorch's own output moves when roundings flip. Three runs measure it
# for a large output, but for a classifier's two logits all three may fall short by chance. So a
# graph fails only after this many runs.
_MOST_FLOOR_RUNS = 30


class _Point(NamedTuple):
    """A place where the two are compared: a side of one call of a layer, or a model's output."""

    name: str
    number: int
    where: str


def tolerance_for(layers: Mapping[str, QuantLayer]) -> float:
    """1e-4 in float32. In half precision each operator between two layers rounds."""
    return max([1e-4, *(10 * torch.finfo(layer.float_dtype).eps for layer in layers.values())])


def followed_values(
    graph: Graph, layers: Mapping[str, QuantLayer], only_codes: bool
) -> Iterator[str]:
    """The values that a graph has to expose: for `on_codes`, or else for `on_values`."""
    yield from graph.attention_codes
    for this, site in graph.sites.items():
        yield site.codes
        if not only_codes:
            yield from (str(site.input.name), site.output)
        elif this.layer in layers and layers[this.layer].output_scale is not None:
            yield site.wide_output


class Lockstep:
    """One probe, and the values that the graph computed from it."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, QuantLayer],
        graph: Graph,
        probe: Probe,
        values: Mapping[str, Tensor],
        findings: Findings,
    ) -> None:
        self.model, self.layers, self.graph, self.probe = model, layers, graph, probe
        self.values, self.findings = values, findings
        self.inputs = named_inputs(model, probe.batch)
        self.masks = token_masks(self.inputs)
        if graph.has_past:  # the mask covers the past too
            self.masks += [mask[:, -self.inputs["input_ids"].shape[1] :] for mask in self.masks]
        self.tolerance = tolerance_for(layers)
        self._generator = torch.Generator().manual_seed(0)
        self._errors: dict[_Point, float] = {}
        self._expert: ExpertRows | None = None
        """Set while an expert's layer is being compared."""

    def overflows(self) -> bool:
        """Whether the graph has NaN or infinity at a layer's input, or in its outputs."""
        names = [*(str(site.input.name) for site in self.graph.sites.values()), *self.graph.outputs]
        wide = (self.values[name] for name in names if self.values[name].element_size() > 1)
        return not all(value.sum(dtype=torch.float32).isfinite() for value in wide)

    def on_values(self) -> None:
        """Follow each layer's input and output."""
        self._check("lockstep", self._follow_values)

    def on_codes(self, check: str) -> None:
        """Follow only the codes, which leaves the runtime free to fuse the rest."""
        self._check(check, self._follow_codes)

    def end_to_end(self, check: str) -> None:
        """The outputs alone, against how far PyTorch's own move when roundings flip."""

        def jittered(_: str, layer: QuantLayer, x: Tensor) -> Tensor:
            parts = parts_of(layer)
            shaken = self._shaken(parts.inputs.transform(x, parts.inputs.spatial), 1e-3)
            rounded = _as_deployed(parts).fake_quantize(shaken)
            return parts.finish(parts.unrounded_output(rounded), layer.float_dtype)

        def jittered_matmul(_: str, own: QuantAttention, matmul: str, *operands: Tensor) -> Tensor:
            return own.qdq_product(matmul, *(self._shaken(x, 1e-3) for x in operands))

        expected = self._outputs()
        errors = {name: self._distance(self.values[name], t, name) for name, t in expected.items()}
        allowed = dict.fromkeys(expected, self.tolerance)
        ties = ties_shaken(self.tolerance, self._generator) if self.graph.top_k else nullcontext()
        matmuls = products_replaced(self.model, jittered_matmul)
        cache = roundings_replaced(
            self.model, lambda _, own, x: own.fake_quantize(self._shaken(x.float(), 1e-3)).to(x)
        )
        with forwards_replaced(self.layers, jittered), matmuls, cache, ties:
            for _ in range(_MOST_FLOOR_RUNS):
                if all(errors[name] <= allowed[name] for name in errors):
                    break  # more runs could only raise the floor
                for name, moved in self._outputs().items():
                    floor = self._distance(moved, expected[name], name)
                    allowed[name] = max(allowed[name], 3 * floor)
        for name, error in errors.items():
            self.findings.add(name, check, error, allowed[name], self._detail("model output"))

    def _check(self, check: str, follow: _Follow) -> None:
        """On made-up inputs, such as huge ones before a softmax, the operators between two layers
        may magnify the last bit. The error there may be as large as what a small shake adds."""
        errors = shaken = self._run(check, follow, 0.0)
        if self.probe.label and not all(error <= self.tolerance for error in errors.values()):
            shaken = self._run(check, follow, self.tolerance / 10)
        for point, error in errors.items():
            added = shaken.get(point, error) - error
            allowed = max(self.tolerance, added if math.isfinite(added) else 0)
            self.findings.add(point.name, check, error, allowed, self._detail(point.where))

    def _run(self, check: str, follow: _Follow, shake: float) -> dict[_Point, float]:
        counts: Counter[str] = Counter()
        made, self._errors = set(), {}
        routing = Routing(self.graph, self.values, self.masks, self.tolerance)

        def forward(name: str, layer: QuantLayer, x: Tensor) -> Tensor:
            self._expert = routing.rows.get(name)
            this = Call(name, self._expert.number if self._expert else counts[name])
            counts[name] += 1
            made.add(this)
            if this in self.graph.sites:
                return self._shaken(follow(this, self.graph.sites[this], x), shake)
            if this not in self.graph.unused:
                self.findings.fail(name, check, self._detail("the graph lacks this layer's nodes"))
            return layer.qdq_forward(x)

        def product(name: str, own: QuantAttention, matmul: str, *operands: Tensor) -> Tensor:
            this = Call(name, counts[name])
            counts[name] += 1
            if this in self.graph.matmuls:
                return self._shaken(self._follow_matmul(this, own, matmul, operands), shake)
            if this not in self.graph.unused:
                self.findings.fail(name, check, self._detail("the graph lacks this matmul's nodes"))
            return own.qdq_product(matmul, *operands)

        def rounding(name: str, own: Quantizer, x: Tensor) -> Tensor:
            this = Call(name, counts[name])
            counts[name] += 1
            if site := self.graph.roundings.get(this):
                point = _Point(*this, "in the codes of its cache")
                return self._follow_operand(point, site.codes, own, x, self._across_heads).to(x)
            if this not in self.graph.unused:
                self.findings.fail(name, check, self._detail("the graph does not round it"))
            return own.fake_quantize(x).to(x)

        with (
            forwards_replaced(self.layers, forward),
            roundings_replaced(self.model, rounding),
            products_replaced(self.model, product),
            routing.followed(self.model, self.layers),
        ):
            outputs = self._outputs(shake)
        self._expert = None
        misrouted = {_Point(*this, "in its routing"): e for this, e in routing.errors.items()}
        self._errors = misrouted | self._errors
        for extra in self.graph.sites.keys() - made - routing.idle:
            detail = self._detail("the graph calls it, and the model does not")
            self.findings.fail(extra.layer, check, detail)
        for name, output in outputs.items():
            found = self.values.get(name)
            error = math.inf if found is None else self._distance(found, output, name)
            self._errors[_Point(name, 0, "model output")] = error
        return self._errors

    def _outputs(self, shake: float = 0.0) -> dict[str, Tensor]:
        batch = map_leaves(lambda tensor: self._shaken(tensor, shake), self.probe.batch)
        with left_as_it_was(self.model):
            return graph_outputs(call(self.model, batch), self.inputs)

    def _shaken(self, x: Tensor, share: float) -> Tensor:
        """`x` with relative noise of this size. Whole numbers, as in a mask, stay exact."""
        if not share or not x.is_floating_point() or torch.equal(x, x.round()):
            return x
        return x * (1 + share * torch.randn(x.shape, generator=self._generator)).to(x)

    def _detail(self, text: str) -> str:
        return f"{text}, with {self.probe.label}" if self.probe.label else text

    def _distance(self, found: Tensor, expected: Tensor, name: str = "") -> float:
        """Relative L2 over real tokens. What attention gives a padded position is undefined."""
        masks = self._expert.masks if self._expert else self.masks
        if found.shape == expected.shape and masks:
            if name.startswith("present."):  # tokens come after the heads there
                found, expected = found.transpose(1, 2), expected.transpose(1, 2)
            found, expected = real_rows(found, masks), real_rows(expected, masks)
        return relative_l2(found, expected)

    def _layer_value(self, name: str) -> Tensor:
        """One of the graph's values at a layer. Of an expert's, just the rows of its own tokens."""
        value, rows = self.values[name], self._expert.selection if self._expert else None
        return value if rows is None or value.shape[:1] != rows.shape else value[rows]

    def _follow_values(self, this: Call, site: Site, x: Tensor) -> Tensor:
        theirs = self._layer_value(str(site.input.name))
        self._errors[_Point(*this, "at its input")] = self._distance(theirs, x)
        layer, x = self.layers[this.layer], _adopted(theirs, x)
        if layer.float_dtype == torch.float32:
            return self._follow_output(this, site.output, parts_of(layer).inputs.fake_quantize(x))
        # ONNX Runtime may skip a cast to float16 and back, so the layer saw more bits than these.
        return self._follow_output(this, site.output, self._their_rounding(this, site, x))

    def _follow_codes(self, this: Call, site: Site, x: Tensor) -> Tensor:
        layer, rounded = self.layers[this.layer], self._their_rounding(this, site, x)
        if layer.output_scale is None:
            return parts_of(layer).unrounded_output(rounded).to(layer.float_dtype)
        return self._follow_output(this, site.wide_output, rounded)

    def _their_rounding(self, this: Call, site: Site, x: Tensor) -> Tensor:
        """Check the graph's codes for the input `x`, and return the values that they stand for."""
        inputs = parts_of(layer := self.layers[this.layer]).inputs
        exact, scale = inputs.in_codes(x)
        if not inputs.rounds:
            theirs = self._layer_value(site.codes)
            theirs = theirs[0] if theirs.dim() == exact.dim() + 1 else theirs  # a batch of one
            self._errors[_Point(*this, "in its operand")] = self._distance(theirs, exact)
            return _adopted(theirs, exact)
        own = encode(exact, inputs.scheme.format)
        codes = self._layer_codes(site, layer, own)
        error = _beyond_rounding(decode(codes), decode(own), exact, self._distance)
        self._errors[_Point(*this, "in its codes")] = error
        return decode(_adopted(codes, own)).mul_(scale)

    def _follow_matmul(
        self, this: Call, attention: QuantAttention, matmul: str, operands: Sequence[Tensor]
    ) -> Tensor:
        """Check the graph's codes for both operands of a matmul of attention, and multiply them."""
        rounded = []
        for operand, x, name in zip(matmul, operands, self.graph.matmuls[this].codes, strict=True):
            point, own = _Point(*this, f"in its codes of {operand}"), attention.quantizer(operand)
            rounded.append(self._follow_operand(point, name, own, x, partial(self._apart, operand)))
        return torch.bmm(*rounded)

    def _follow_operand(
        self, point: _Point, name: str, quantizer: Quantizer, x: Tensor, distance: Distance
    ) -> Tensor:
        """Check the graph's codes for `x`, under this name, and return what they stand for."""
        exact, scale = quantizer.in_codes(x)
        own = encode(exact, quantizer.scheme.format)
        codes = self.values[name].to(own.device).view(own.dtype)
        self._errors[point] = _beyond_rounding(decode(codes), decode(own), exact, distance)
        return decode(_adopted(codes, own)).mul_(scale)

    def _across_heads(self, found: Tensor, expected: Tensor) -> float:
        return self._distance(found.transpose(1, 2), expected.transpose(1, 2))

    def _apart(self, operand: str, found: Tensor, expected: Tensor) -> float:
        """`_distance` for an operand of attention, which has the heads in its batch axis."""
        batch = len(self.masks[0]) if self.masks else 1
        if len(found) % batch:
            return relative_l2(found, expected)
        tokens = 3 if operand == "k" else 2  # the keys are transposed
        a, b = (x.unflatten(0, (batch, -1)).movedim(tokens, 1) for x in (found, expected))
        return self._distance(a, b)

    def _follow_output(self, this: Call, name: str, rounded: Tensor) -> Tensor:
        layer, theirs = self.layers[this.layer], self._layer_value(name)
        error, own = compared_output(layer, rounded, theirs, self._distance)
        self._errors[_Point(*this, "at its output")] = error
        return _adopted(theirs, own)

    def _layer_codes(self, site: Site, layer: QuantLayer, own: Tensor) -> Tensor:
        """A Q node's output laid out like the layer's `own` codes: signed, and without padding."""
        geometry, multiplies_codes = layer.geometry, self.graph.target.multiplies_codes
        if multiplies_codes and not geometry.spatial:  # zeros fill the last tiles
            rows = self.values[site.codes].flatten(0, -2)[:, : geometry.in_channels]
            chosen = self._expert.selection if self._expert else None
            stored = (
                rows[: own.shape[:-1].numel()] if chosen is None else rows[: len(chosen)][chosen]
            )
        else:
            stored = self._layer_value(site.codes)
        stored = stored.to(own.device).view(torch.uint8)
        stored = stored ^ 0x80 if own.dtype == torch.int8 and site.offset else stored
        if multiplies_codes and geometry.skips_positions:  # the Q sees only the positions in use
            whole = padded(geometry, own.view(torch.uint8))
            strided: Any = (..., *(slice(None, None, step) for step in geometry.stride))
            used = whole[strided]
            if used.numel() == stored.numel():
                used.copy_(stored.reshape(used.shape))
                stored = whole
        if geometry.padding_mode != "zeros" or multiplies_codes:
            inside: Any = (..., *(slice(start, -end or None) for start, end in geometry.padding))
            stored = stored[inside]
        fits = stored.numel() == own.numel()
        return (stored.reshape(own.shape) if fits else stored).view(own.dtype)


def _as_deployed(parts: Parts) -> Quantizer:
    """What rounds a layer's transformed input in ONNX Runtime, with its default options.

    MatMulNBits rounds a float input to int8, with a scale for each group of the weight.
    """
    weights = parts.weight.scheme
    if parts.inputs.rounds or parts.geometry.spatial or not weights.format.is_integer:
        return parts.inputs._replace(transform=InputTransform())
    return Quantizer(Scheme(FORMATS["int8"], 1, weights.block_columns), None)


def compared_output(
    layer: QuantLayer, rounded: Tensor, theirs: Tensor, distance: Distance
) -> tuple[float, Tensor]:
    """How far `theirs` is from the layer's output for a fake-quantized input, and that output."""
    parts = parts_of(layer)
    exact = parts.unrounded_output(rounded)
    own = parts.finish(exact, layer.float_dtype)
    if parts.outputs is None:
        return distance(theirs, own), own
    in_range = torch.mul(*parts.outputs.in_codes(exact))
    return _beyond_rounding(theirs.to(exact), own.to(exact), in_range, distance), own


def _adopted(theirs: Tensor, own: Tensor) -> Tensor:
    """The graph's value, for PyTorch to go on from. If its shape is wrong, PyTorch's own."""
    return theirs.to(own, copy=True) if theirs.shape == own.shape else own


def _beyond_rounding(theirs: Tensor, own: Tensor, exact: Tensor, distance: Distance) -> float:
    """How much farther from `exact` their rounding is than ours: nothing, for a flipped tie."""
    if theirs.shape != own.shape:
        return math.inf
    return distance(exact + ((theirs - exact).abs() - (own - exact).abs()), exact)
