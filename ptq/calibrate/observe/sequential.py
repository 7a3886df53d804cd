"""Solving each layer on the inputs that it will really get, to give what the float layer gave.

Those inputs have *drifted*: the quantized layers before it have added their errors, and so has its
own input quantizer. The part of that drift which is a linear function of the drifted input can be
cancelled by changing the weight, before it is rounded. A layer whose output is added to a residual
stream is solved to give float's sum, and so it cancels the stream's drift too.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.observers import Hessian
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block, Origin
from ptq.errors import warn
from ptq.execution.hooks import Stop, sums_hooked
from ptq.execution.padding import real_rows
from ptq.kernels.float32 import add_product

# Each stage runs the block once more. A transformer's block has four, and a whole model has many.
_MOST_STAGES = 8
_RUN = 256  # rows. Neighbouring tokens are alike, so they go to the same half
_LOUDEST = 8.0  # a row's error counts for at most this many times the median row's


class FloatInputs:
    """What each sequential layer got in the float model, to compare its drifted inputs with."""

    def __init__(self, block: Block) -> None:
        self.paired, self.spool = block.is_repeatable, block.new_spool()
        self.calls: dict[str, list[int | None]] = defaultdict(list)
        """For each layer, in the order that they first ran: where each call's input is spooled."""
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)
        """How often each layer ran in each batch."""
        self.masks: dict[int, list[Tensor]] = {}
        """Each batch's token masks, as the block's first layer had them."""
        self.sums: dict[str, list[int]] = defaultdict(list)
        """Where each sum that a layer's output went into is spooled."""
        self._latest: tuple[Tensor, int] | None = None
        self._awaited: dict[nn.Module, tuple[str, Origin]] = {}

    def sums_watched(self, layers: Sequence[Candidate]) -> AbstractContextManager[None]:
        def keep(module: nn.Module, total: Tensor) -> None:
            if module in self._awaited:
                name, origin = self._awaited.pop(module)
                self.sums[name].append(len(self.spool))
                self.spool.append(real_rows(total, origin.masks))

        return sums_hooked([layer.module for layer in layers if self.is_kept(layer)], keep)

    def forget_from(self, batch: int) -> None:
        """Drop the calls of this batch and of all later ones."""
        for name, counts in self.batches.items():
            self.batches[name] = Counter({b: n for b, n in counts.items() if b < batch})
            del self.calls[name][self.batches[name].total() :]
            del self.sums[name][self.batches[name].total() :]

    def runs_once(self, layer: Candidate) -> bool:
        """Whether the layer has one call in each batch that reaches it."""
        return not layer.routed and set(self.batches[layer.name].values()) == {1}

    def is_added(self, layer: Candidate) -> bool:
        """Whether the layer's every output was added to another tensor."""
        return self.is_kept(layer) and len(self.sums[layer.name]) == len(self.calls[layer.name])

    def is_kept(self, layer: Candidate) -> bool:
        """Whether its rows pair with float's. An expert's do not, since drift changes routes."""
        is_plain = self.paired and not (layer.routed or layer.geometry.spatial)
        return is_plain and layer.settings.weights.sequential

    def __call__(self, layer: Candidate, x: Tensor, origin: Origin) -> None:
        self.masks.setdefault(origin.batch, origin.masks)
        if (kept := self.is_kept(layer)) and (not self._latest or x is not self._latest[0]):
            self._latest = x, len(self.spool)  # siblings get the very same tensor
            self.spool.append(real_rows(x, origin.masks))
        self.calls[layer.name].append(self._latest[1] if kept and self._latest else None)
        self._awaited[layer.module] = layer.name, origin
        self.batches[layer.name][origin.batch] += 1


def stages(layers: Sequence[LayerProgress], order: Sequence[str]) -> list[list[LayerProgress]]:
    """Split the layers into the sets to solve one after another. `order` is how they ran.

    Siblings go together, and so does the same projection of all of a module's experts.
    """
    groups: dict[Any, list[LayerProgress]] = defaultdict(list)
    places = {name: place for place, name in enumerate(order)}
    for layer in sorted(layers, key=lambda layer: places.get(layer.name, len(order))):
        key, expert = layer.stats.first_sibling, layer.candidate.expert
        groups[(expert.stack, expert.projection) if expert else key].append(layer)
    ordered, size = list(groups.values()), -(-len(groups) // _MOST_STAGES)
    runs = (ordered[start : start + size] for start in range(0, len(ordered), size or 1))
    return [[layer for group in run for layer in group] for run in runs]


def observe_drifted(
    block: Block, layers: Sequence[LayerProgress], floats: FloatInputs, ranks: ProcessGroup
) -> None:
    """Give one stage's layers their `hessian`. The earlier stages have to stand in quantized."""
    if not floats.paired:
        warn(
            "no layer gets a drift correction, since a function may not give the same data twice. "
            "For that correction, pass batches."
        )
    # Only a stage's first siblings are corrected. Later layers would cancel the same drift again,
    # and so would two siblings that add to one sum.
    first = layers[0].siblings(layers)
    is_added = len(first) == 1 and all(ranks.gather(floats.is_added(first[0].candidate)))
    leaders = {layer: _first_with_same_hessian(layer, layers) for layer in layers}
    sums = {
        layer.candidate.module: _HessianAccumulator(
            layer, floats, corrects=layer in first, is_added=is_added and layer in first
        )
        for layer in dict.fromkeys(leaders.values())
    }
    # Once the stage has what it needs of a batch, the rest of the block need not run.
    once = floats.paired and all(each.runs_once for each in sums.values())

    def stop_if_done(origin: Origin) -> None:
        if once and all(each.done_with == origin.batch for each in sums.values()):
            raise Stop

    def on_input(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if layer.module in sums:
            sums[layer.module].on_input(x, origin)
            stop_if_done(origin)

    def on_sum(module: nn.Module, total: Tensor) -> None:
        if origin := sums[module].on_sum(total):
            stop_if_done(origin)

    with sums_hooked([first[0].candidate.module] if is_added else [], on_sum):
        block.replay(on_input, quantized=True)
    for each in sums.values():
        each.finish(ranks)
    for layer, leader in leaders.items():
        layer.hessian = sums[leader.candidate.module].hessian


class _HessianAccumulator:
    """Sums one layer's Hessian and drift, call by call."""

    def __init__(
        self, layer: LayerProgress, floats: FloatInputs, corrects: bool, is_added: bool
    ) -> None:
        """`is_added` says that the layer's output goes into a residual stream."""
        stats, inputs = layer.stats, layer.inputs
        self.layer, self.floats, self.name = layer, floats, layer.name
        geometry, like = stats.candidate.geometry, stats.sample
        self.hessian = Hessian(geometry.groups, geometry.reduction, like.device)
        if is_added:
            self.hessian.residual_error = like.new_zeros(2, *geometry.shape)
        if corrects and floats.is_kept(stats.candidate) and (inputs.rounds or not is_added):
            self.hessian.drift = like.new_zeros(2, geometry.reduction, geometry.reduction)
        self.runs_once = floats.runs_once(stats.candidate)
        self.done_with: int | None = None
        """The latest batch in which the layer's call has been seen to its end."""
        self._calls = self._paired = 0
        self._awaiting: tuple[Origin, Tensor, Tensor] | None = None

    def on_input(self, x: Tensor, origin: Origin) -> None:
        stats, hessian, transform = self.layer.stats, self.hessian, self.layer.inputs.transform
        self._calls += 1
        if hessian.residual_error is None:
            self.done_with = origin.batch
        if stats.candidate.geometry.spatial:
            if x.numel():
                hessian.update(stats.hessian_rows(transform, x, origin.masks))
            return
        rows, plain = real_rows(x, origin.masks).float(), transform.unrotated()
        factors, centre = stats.outlier_factors(rows)[:, None], stats.centre(transform.shift)
        drifted = transform.rotated(self.layer.inputs.fake_quantize(rows))
        centred = (drifted if centre is None else drifted - plain(centre)) * factors
        hessian.update(centred)
        before: Tensor | None = rows  # in a sum, the drift of the input shows by itself
        if hessian.residual_error is None:
            before = self._in_float(self.floats.calls[self.name], rows)
        else:
            self._awaiting = origin, centred, factors
        if hessian.drift is not None and before is not None:
            drift = (plain(before) - drifted).mul_(factors)
            self._add_by_halves(hessian.drift, drift, centred)

    def on_sum(self, total: Tensor) -> Origin | None:
        """Take the sum that the latest call's output went into, and return that call's origin."""
        if self._awaiting is None or self.hessian.residual_error is None:
            return None
        (origin, centred, factors), self._awaiting = self._awaiting, None
        rows, self.done_with = real_rows(total, origin.masks).float(), origin.batch
        if (before := self._in_float(self.floats.sums[self.name], rows)) is not None:
            error = (before - rows).mul_(factors)
            sizes = error.norm(dim=1, keepdim=True)  # a stream's first token can be huge
            error *= (_LOUDEST * sizes.median() / sizes).nan_to_num_(1.0).clamp_(max=1)
            self._add_by_halves(self.hessian.residual_error, error, centred)
        return origin

    def finish(self, ranks: ProcessGroup) -> None:
        """Add up all ranks' sums. The drift is dropped unless every call paired with float's."""
        if not all(ranks.gather(self._paired == self._calls == len(self.floats.calls[self.name]))):
            if self.hessian.drift is not None or self.hessian.residual_error is not None:
                warn(
                    f"{self.name} gets no drift correction: after the quantized layers before it, "
                    "the model calls it on other rows than in float"
                )
            self.hessian.drift = self.hessian.residual_error = None
        self.hessian.finish(ranks, self.layer.owner)

    def _add_by_halves(self, sums: Tensor, error: Tensor, x: Tensor) -> None:
        """Add errorᵀ x for the latest call. Runs of rows go to the two halves in turn."""
        first = self.hessian.rows - len(x)
        for run in range(first // _RUN, -(-self.hessian.rows // _RUN)):
            rows = slice(max(0, run * _RUN - first), (run + 1) * _RUN - first)
            add_product(sums[run % 2][None], error[rows].T[None], x[rows].T[None])

    def _in_float(self, spooled: Sequence[int | None], rows: Tensor) -> Tensor | None:
        """What the float model had in place of these rows of the latest call, if that is known."""
        index = next(iter(spooled[self._calls - 1 :]), None)
        if index is None or (before := self.floats.spool[index]).shape != rows.shape:
            return None
        self._paired += 1
        return before


def _first_with_same_hessian(
    layer: LayerProgress, layers: Sequence[LayerProgress]
) -> LayerProgress:
    """The first sibling whose Hessian is this layer's too, and is needed on the same rank."""

    def identity(each: LayerProgress) -> Any:
        if each.candidate.routed or each.candidate.geometry.spatial:
            return each.name
        tensors = (each.inputs.scale, each.inputs.global_scale, *each.inputs.transform[:2])
        values = [None if tensor is None else tensor.tolist() for tensor in tensors]
        return each.candidate.settings, each.owner, values

    own = identity(layer)
    return next(other for other in layer.siblings(layers) if identity(other) == own)
