"""Running PyTorch in step with a graph.

At each exposed point PyTorch's value is compared with the graph's, and PyTorch then goes on from
the graph's. A rounding that flips on a last-bit difference cannot grow through the layers, and a
fault shows where it is.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.equivalence.graph import Call, Graph, Site, graph_outputs
from ptq.equivalence.verdict import Findings, relative_l2
from ptq.formats import FORMATS, decode, encode
from ptq.layers import QuantLayer
from ptq.running.batches import Batch, call, named_inputs
from ptq.running.padding import real_rows, token_masks
from ptq.running.patching import patched
from ptq.sources.past import PAST


def tolerance_for(layers: Mapping[str, QuantLayer]) -> float:
    """1e-4 in float32. In float16 each operator between two layers rounds to 11 bits."""
    return max(1e-4, *(10 * torch.finfo(layer.float_dtype).eps for layer in layers.values()))


class Lockstep:
    """One batch, and the values that the graph computed from it."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, QuantLayer],
        graph: Graph,
        batch: Batch,
        values: Mapping[str, Tensor],
        findings: Findings,
    ) -> None:
        self.model, self.layers, self.graph, self.batch = model, layers, graph, batch
        self.values, self.findings = values, findings
        self.inputs = named_inputs(model, batch)
        self.masks = token_masks(self.inputs)
        if any(name.startswith(f"{PAST}.") for name in self.inputs):  # a mask covers those too
            self.masks += [mask[:, -self.inputs["input_ids"].shape[1] :] for mask in self.masks]
        self.tolerance = tolerance_for(layers)

    def on_values(self) -> None:
        """Check 2: follow each layer's input and output."""
        self._run("lockstep", self._follow_values)

    def on_codes(self) -> None:
        """Check 3: follow only the codes, which leaves the runtime free to fuse the rest."""
        self._run("deployed", self._follow_codes)

    def _run(self, check: str, follow: Callable[[str, Site, Tensor], Tensor]) -> None:
        counts: Counter[str] = Counter()
        made = set()

        def forward(name: str, input: Tensor, qop: bool | None = None) -> Tensor:
            this = Call(name, counts[name])
            counts[name] += 1
            made.add(this)
            if this in self.graph.sites:
                return follow(name, self.graph.sites[this], input)
            if this not in self.graph.unused:
                self.findings.fail(name, check, "the graph lacks this layer's Q or DQ nodes")
            return self.layers[name].qdq_forward(input)

        with patched("forward", [(m, partial(forward, name)) for name, m in self.layers.items()]):
            outputs = graph_outputs(call(self.model, self.batch), self.inputs)
        for extra in self.graph.sites.keys() - made:
            self.findings.fail(extra.layer, check, "the graph calls it, and the model does not")
        for name, output in outputs.items():
            error = self.distance(self.values[name], output, name)
            self.findings.add(name, check, error, self.tolerance, "model output")

    def distance(self, found: Tensor, expected: Tensor, name: str = "") -> float:
        """Relative L2 over real tokens. What attention gives a padded position is undefined."""
        if found.shape == expected.shape and self.masks:
            if name.startswith("present."):  # tokens come after the heads there
                found, expected = found.transpose(1, 2), expected.transpose(1, 2)
            found, expected = real_rows(found, self.masks), real_rows(expected, self.masks)
        return relative_l2(found, expected)

    def _follow_values(self, name: str, site: Site, x: Tensor) -> Tensor:
        x = self._adopt(name, site.input, x, "at its input")
        layer = self.layers[name]
        if layer.output_scale is None:
            return self._adopt(name, site.output, layer.qdq_forward(x), "at its output")
        return self._requantized(name, "lockstep", site, lambda: layer.qdq_forward(x))

    def _adopt(self, name: str, value: str, own: Tensor, where: str) -> Tensor:
        theirs = self.values[value]
        self.findings.add(name, "lockstep", self.distance(theirs, own), self.tolerance, where)
        return theirs.to(own, copy=True) if theirs.shape == own.shape else own

    def _follow_codes(self, name: str, site: Site, x: Tensor) -> Tensor:
        layer = self.layers[name]
        fmt = FORMATS[layer.record.inputs.format]
        smoothed = layer._smooth(x)
        scale = layer._scale_of(smoothed)
        exact = (smoothed / scale).clamp(fmt.lowest, fmt.largest)
        own, codes = encode(exact, fmt), _layer_codes(self.values[site.codes], site, layer, x.dim())
        error = self._beyond_rounding(decode(codes).to(exact), decode(own), exact)
        self.findings.add(name, "deployed", error, self.tolerance, "at its input")
        codes = codes.to(own.device) if codes.shape == own.shape else own
        with patched("_quantize_input", [(layer, lambda _: (decode(codes), scale))]):
            if layer.output_scale is None:
                return layer.qdq_forward(x)
            return self._requantized(name, "deployed", site, lambda: layer.qdq_forward(x))

    def _requantized(self, name: str, check: str, site: Site, run: Callable[[], Tensor]) -> Tensor:
        """Follow the output of a layer that rounds it once more."""
        layer: Any = self.layers[name]
        with patched("_quantize_output", [(layer, lambda y: y)]):
            exact = run()
        fmt, theirs = FORMATS[layer.record.output_format], self.values[site.output].to(exact)
        scale = layer.geometry.on_channels(layer.output_scale)
        exact = exact.clamp(fmt.lowest * scale, fmt.largest * scale)
        own = layer._quantize_output(exact).to(exact)
        error = self._beyond_rounding(theirs, own, exact)
        self.findings.add(name, check, error, self.tolerance, "at its output")
        return theirs.clone() if theirs.shape == own.shape else own

    def _beyond_rounding(self, theirs: Tensor, own: Tensor, exact: Tensor) -> float:
        """How much farther from `exact` their rounding is than ours: nothing, for a flipped tie."""
        if theirs.shape != own.shape:
            return float("inf")
        return self.distance(exact + ((theirs - exact).abs() - (own - exact).abs()), exact)


def _layer_codes(stored: Tensor, site: Site, layer: QuantLayer, rank: int) -> Tensor:
    """A Q node's output as the layer's own codes: signed, unpadded, and of the input's rank."""
    fmt, geometry = FORMATS[layer.record.inputs.format], layer.geometry
    if fmt.is_integer and site.offset:
        stored = stored ^ 0x80
    if geometry.padding_mode != "zeros":
        stored = stored[
            (..., *(slice(before, -after or None) for before, after in geometry.padding))
        ]
    return (stored[0] if stored.dim() > rank else stored).view(fmt.dtype)
