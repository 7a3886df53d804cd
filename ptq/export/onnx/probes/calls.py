"""The calls that a graph is checked on: the user's, and others from all over what it admits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, combinations
from math import prod

import torch
from torch import nn

from ptq.equivalence import Findings
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import Batch, call, named_inputs, named_outputs, with_tensors
from ptq.execution.hooks import inputs_hooked
from ptq.execution.patching import left_as_it_was
from ptq.execution.resizing import with_axes
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.interface import Sizes, words_in
from ptq.export.onnx.probes import thresholds
from ptq.export.onnx.probes.values import Padding, Values, embedded_inputs, without_empty_rows
from ptq.layers import quant_layers
from ptq.models import past

_LONGEST = 10_000
_LONGEST_END = 1024  # the upper end of an axis's range is tried if it is no more than this
_MOST_ELEMENTS = 2**22  # of one input, when an axis is made long
_MOST_SAMPLES = 80
_IDS_AT_ONCE = 4096
_USUAL_LENGTH, _LONG_LENGTH = 24, 200
_LONGEST_TO_SHORTEN = 2048  # longer axes are mostly sound, of which a model needs a lot
_GAINS = (-8.0, 300.0)


class Depth(IntEnum):
    """The last of the checks that a probe goes through."""

    LOCKSTEP, DEPLOYED, END_TO_END = range(3)


@dataclass(frozen=True)
class Probe:
    batch: Batch
    depth: Depth
    label: str = ""
    """What is special about it, for messages. It is empty for the user's own batches."""
    admitted: bool = True
    """If not, the file is right to refuse it."""
    passed: bool = False
    """Whether it went through lockstep as it was made."""


class Probes:
    """Makes the probes for one graph. For a graph with a past, use it inside `past.with_past`."""

    def __init__(self, model: nn.Module, graph: Graph, data: Sequence[Batch]) -> None:
        """`data` are plain batches, without a past."""
        self.model, self.interface, self.data = model, graph.interface, data
        self.has_past = graph.has_past
        self._passes: Callable[[Probe], bool] | None = None
        self.numbers = thresholds.in_graph(graph.nodes)
        if not self.has_past:
            for batch in data:
                self._check_names(batch, graph)
        self.base = self.interface.nearest(self._sizes_of(data[0]))
        self.batch_axes = {shape[0] for shape in self.interface.shapes.values() if shape}
        self.usual = self.interface.nearest({w: self._usual(w) for w in self.base})
        self.example = self._at(self.usual, data[0])
        if not self._model_accepts(self.example):
            self.usual, self.example = self.base, self._at(self.base, data[0])
        self.tiny = self.interface.nearest(dict.fromkeys(self.base, 2))
        if not self._model_accepts(self._at(self.tiny, data[0])):
            self.tiny = self._few_samples(2)
        self.embedded = embedded_inputs(model, self.example)
        self.values = Values(self.embedded, [*self.numbers, *thresholds.special_tokens(model)])

    @contextmanager
    def trying(self, passes: Callable[[Probe], bool]) -> Iterator[None]:
        """While this is open, each made-up probe is first given to `passes`, to try in lockstep.

        If it passes, the model has accepted it too, and need not be called just to see that.
        """
        self._passes = passes
        try:
            yield
        finally:
            self._passes = None

    def all(self, findings: Findings) -> Iterator[Probe]:
        """Every probe. Those that cannot be made are noted in `findings` as skipped."""
        yield from self.given()
        small = (probe for _, probe in self.small(self.tiny))
        reason = "on these made-up inputs, the model itself fails or overflows"
        for probe in chain(
            self._ordinary(), small, self._long(findings), self._far_past_the_range()
        ):
            if probe:
                yield probe
            else:
                findings.skip("lockstep", reason)
        # Outside the file's conditions, a size that the model rejects too needs no check.
        yield from filter(None, self._breaking_conditions())

    def small(self, others: Sizes) -> Iterator[tuple[Sizes, Probe | None]]:
        """Each axis at its smallest, then pairs of them, then all. The tracer never looks there."""
        least = {
            word: self.interface.nearest(self.usual | {word: 0})[word]
            for word in self.interface.free_axes
        }
        ends = [(w, n) for w, low in least.items() for n in range(low, max(low + 1, 2))]
        for count in sorted({1, 2, len(least)} - {0}):
            for chosen in combinations(ends, count):
                sizes = self.interface.with_sizes(others, dict(chosen))
                if len(dict(chosen)) == count and self.interface.admits(sizes):
                    depth = Depth.DEPLOYED if count == len(least) else Depth.LOCKSTEP
                    yield dict(chosen), self.made_up(sizes, depth)

    def made_up(
        self, sizes: Sizes, depth: Depth, padding: Padding = "none", gain: float = 1.0
    ) -> Probe | None:
        """With new values if the model takes them, or else with the user's, or else None."""
        features = [f"{word} {size}" for word, size in sizes.items()]
        features += {"none": [], "right": ["padding"], "everywhere": ["holes in the mask"]}[padding]
        features += [f"inputs times {gain:g}"] * (gain != 1)
        for fresh in (True, False) if gain == 1 else (True,):
            try:
                batch = self._at(sizes, self.data[0], padding, gain if fresh else None)
            except PtqError:  # working out its past failed
                continue
            label = ", ".join(features) or "made-up inputs"
            probe = Probe(batch, depth, label, self.interface.admits(sizes))
            if probe.admitted and self._passes and self._passes(probe):
                return replace(probe, passed=True)
            if self._model_accepts(batch):
                return probe
        return None

    def plain(self) -> Batch:
        """The first batch at the sizes that the file was traced on."""
        return self._at(self.interface.example, self.data[0])

    def with_many(self, name: str, count: int) -> Batch:
        """A batch of the usual length, with enough samples for many elements of this input."""
        shape, sizes = self.interface.shapes[name], self.usual
        if shape and isinstance(word := shape[0], str):
            each = prod(self.interface.shapes_at(sizes)[name][1:])
            samples = min(count, _MOST_ELEMENTS // self._elements(sizes, word) * each, _IDS_AT_ONCE)
            sizes = self.interface.nearest(sizes | {word: max(sizes[word], samples // each)})
        return self._at(sizes, self.data[0], "none")

    def given(self) -> Iterator[Probe]:
        """The user's batches, cut or repeated to sizes that the file admits."""
        for batch in self.data:
            wanted = [self._sizes_of(batch)]
            if self.has_past:  # a prompt, and then one token, as in generation
                length = past.tokens_of(self.model, batch)[0].shape[1]
                spans = ((0, max(1, length - 1)), (length - 1, 1))
                wanted = [wanted[0] | self._step_sizes(*span) for span in spans]
            for sizes in _distinct(map(self.interface.nearest, wanted)):
                yield Probe(self._at(sizes, batch), Depth.END_TO_END)

    def _ordinary(self) -> Iterator[Probe | None]:
        yield self.made_up(self.usual, Depth.END_TO_END, "right")
        inputs = named_inputs(self.model, self._at(self.usual, self.data[0]))
        if any(n.endswith("mask") or t.dtype == torch.bool for n, t in inputs.items()):
            yield self.made_up(self.usual, Depth.DEPLOYED, "everywhere")

    def _long(self, findings: Findings) -> Iterator[Probe | None]:
        """Each axis in turn past every window and chunk, and past the example."""
        windows = thresholds.in_model(self.model)
        limit = getattr(getattr(self.model, "config", None), "max_position_embeddings", None)
        for word in self.interface.free_axes:
            is_batch = word in self.batch_axes
            others = self.tiny if is_batch else self._few_samples(1)
            most = _MOST_SAMPLES if is_batch else _LONGEST
            most = min(most, _MOST_ELEMENTS // 4**is_batch // self._elements(others, word))
            most = min(most, limit) if isinstance(limit, int) and limit > 0 else most
            marks = {n + n // 8 + 8 for n in self.numbers | windows if n < most - 2}
            ends = (c[2] for c in self.interface.conditions if c[:2] == ["<=", word])
            marks |= {n for n in ends if isinstance(n, int) and n <= _LONGEST_END}
            wanted = min(most, max({5 if is_batch else _LONG_LENGTH, *marks}))
            for size in (max(wanted, self.base[word] + 1), wanted // 2, self.base[word] + 1):
                sizes = self.interface.nearest(others | {word: size})
                if probe := self.made_up(sizes, Depth.LOCKSTEP):
                    break
            yield probe
            beyond = [n for n in windows if n >= sizes[word] and n < (limit or n + 1)]
            if beyond and not is_batch and self.interface.admits(sizes | {word: min(beyond) + 1}):
                reason = (
                    f"the model has a window of {min(beyond):,}, and the checks went up to a "
                    f"{word} of {sizes[word]:,}. Verify on --data with longer samples."
                )
                findings.skip("lockstep", reason)
                warn(reason)

    def _far_past_the_range(self) -> Iterator[Probe | None]:
        """Floats far past what calibration saw, where a clamp or its absence shows."""
        inputs = named_inputs(self.model, self.data[0]).items()
        if any(t.is_floating_point() and not name.endswith("mask") for name, t in inputs):
            for gain in _GAINS:
                yield self.made_up(self._few_samples(2), Depth.DEPLOYED, gain=gain)

    def _breaking_conditions(self) -> Iterator[Probe | None]:
        """For each condition, the nearest sizes that break it."""
        few, found = self._few_samples(1), list[Sizes]()
        for condition in self.interface.conditions:
            words = [word for word in words_in(condition) if word in self.interface.free_axes]
            stated = [n + step for n in condition if isinstance(n, int) for step in (0, 1, -1)]
            trials = (
                self.interface.with_sizes(few, changes)
                for size in (*stated, *range(1, 2 * _LONG_LENGTH))
                for changes in (*({word: size} for word in words), dict.fromkeys(words, size))
                if 0 < size <= _LONGEST_TO_SHORTEN
            )
            breaking = (sizes for sizes in trials if condition in self.interface.broken_by(sizes))
            found += filter(None, [next(breaking, None)])
        return (self.made_up(sizes, Depth.LOCKSTEP) for sizes in _distinct(found))

    def _usual(self, word: str) -> int:
        """A modest size that differs from the example's and from the traced one."""
        size = self.base[word]
        if word in self.batch_axes:
            usual = 3
        elif size > _LONGEST_TO_SHORTEN:
            usual = size // 3
        else:
            is_image = any(word in shape[2:] for shape in self.interface.shapes.values())
            usual = size * 2 // 3 if is_image and size > 8 else _USUAL_LENGTH
            usual += list(self.base).index(word)
        while usual in (size, self.interface.example[word]):
            usual += 1
        return usual

    def _few_samples(self, count: int) -> Sizes:
        batches = {word: count for word in self.usual if word in self.batch_axes}
        return self.interface.nearest(self.usual | batches)

    def _elements(self, sizes: Sizes, word: str) -> int:
        """How many the largest input has for each step along this axis."""
        shapes = self.interface.shapes_at(sizes | {word: 1})
        return max(1, *(prod(shapes[n]) for n, s in self.interface.shapes.items() if word in s))

    def _sizes_of(self, batch: Batch) -> Sizes:
        inputs = named_inputs(self.model, batch)
        if self.has_past:
            inputs = {"input_ids": past.tokens_of(self.model, batch)[0]}
        return self.interface.sizes_of({name: tuple(t.shape) for name, t in inputs.items()})

    def _step_sizes(self, past_tokens: int, new_tokens: int) -> Sizes:
        shapes = self.interface.shapes
        axes = {shapes[f"{past.PAST}.0.key"][2]: past_tokens, shapes["input_ids"][1]: new_tokens}
        return {word: size for word, size in axes.items() if isinstance(word, str)}

    def _at(
        self, sizes: Sizes, batch: Batch, padding: Padding | None = None, gain: float | None = None
    ) -> Batch:
        """The batch at these sizes: with new masks if there is a `padding`, and with new values
        if there is a `gain`."""
        shapes, start = self.interface.shapes_at(sizes), 0
        if self.has_past:
            (samples, new), start = shapes["input_ids"], shapes[f"{past.PAST}.0.key"][2]
            ids, mask = past.tokens_of(self.model, batch)
            batch = Batch((), {"input_ids": ids, "attention_mask": mask})
            shapes = dict.fromkeys(batch.kwargs, (samples, start + new))
        axes = {(name, i): size for name, shape in shapes.items() for i, size in enumerate(shape)}
        inputs = named_inputs(self.model, with_axes(self.model, batch, axes))
        for name, tensor in inputs.items():
            tensor = tensor if gain is None else self.values.fresh(name, tensor, gain)
            tensor = tensor if padding is None else self.values.masked(name, tensor, padding)
            inputs[name] = without_empty_rows(name, tensor)
        if not self.has_past:
            return with_tensors(batch, inputs.values())
        ids, mask = inputs.values()
        with left_as_it_was(self.model):
            return past.step(ids, mask, start, ids.shape[1], past.present_of(self.model, ids, mask))

    def _model_accepts(self, batch: Batch) -> bool:
        """Whether the model has an answer for the batch, with no overflow on the way."""
        layers, finite = quant_layers(self.model).values(), []
        watched = inputs_hooked(layers, lambda _, x: finite.append(bool(x.isfinite().all())))
        try:
            with left_as_it_was(self.model), watched:
                outputs = named_outputs(call(self.model, batch))
        except PtqError:
            return False
        return all(finite) and not any(output.isnan().any() for output in outputs.values())

    def _check_names(self, batch: Batch, graph: Graph) -> None:
        given = {name: tensor.dim() for name, tensor in named_inputs(self.model, batch).items()}
        wanted = {name: len(shape) for name, shape in self.interface.shapes.items()}
        if given.keys() != wanted.keys():
            problem = f"takes {listing(list(wanted))}, but the batch has {listing(list(given))}"
        elif name := next((name for name in given if given[name] != wanted[name]), None):
            problem = f"takes {name} with {wanted[name]} axes, but the batch's has {given[name]}"
        else:
            return
        raise PtqError(
            f"{graph.path.name} {problem}. "
            "Is it the export of this model, and are these the inputs it was exported with?"
        )


def _distinct(choices: Iterable[Sizes]) -> list[Sizes]:
    return list({tuple(sizes.items()): sizes for sizes in choices}.values())
