"""Solving each layer on the inputs that it will really get, to give what the float layer gave.

Those inputs have *drifted*: the quantized layers before it have added their errors, and so has its
own input quantizer. The part of that drift which is a linear function of the drifted input can be
cancelled by changing the weight, before it is rounded. A layer whose output is added to a residual
stream is solved to give float's sum, and so it cancels the stream's drift too.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.float_inputs import FloatInputs
from ptq.calibrate.observe.observers import Hessian
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.walk.blocks import Block, Origin
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.errors import warn
from ptq.execution.hooks import Stop, sums_hooked
from ptq.execution.padding import real_rows
from ptq.kernels.float32 import add_product
from ptq.numerics.quantizer import Quantizer

# Each stage runs the block once more. A transformer's block has four, and a whole model has many.
_MOST_STAGES = 8
_RUN = 256  # rows. Neighbouring tokens are alike, so they go to the same half
_LOUDEST = 8.0  # a row's error counts for at most this many times the median row's


def stages(seen: Mapping[str, InputStats], order: Sequence[str]) -> list[list[str]]:
    """Split the layers into the sets to solve one after another. `order` is how they ran.

    Siblings go together, and so does the same projection of all of a module's experts.
    """
    groups: dict[Any, list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for name in (*order, *seen) if name in seen):
        key, expert = seen[name].first_sibling, seen[name].layer.expert
        groups[(expert.stack, expert.projection) if expert else key].append(name)
    ordered, size = list(groups.values()), -(-len(groups) // _MOST_STAGES)
    runs = (ordered[start : start + size] for start in range(0, len(ordered), size or 1))
    return [[name for group in run for name in group] for run in runs]


def observe_drifted(
    block: Block,
    seen: Mapping[str, InputStats],
    quantizers: Mapping[str, Quantizer],
    floats: FloatInputs,
    ranks: ProcessGroup,
    owners: Mapping[str, int],
) -> dict[str, Hessian]:
    """The Hessians of one stage's layers, `seen`, with the earlier stages standing in quantized."""
    if seen and not floats.paired:
        warn(
            "no layer gets a drift correction, since a function may not give the same data twice. "
            "For that correction, pass batches."
        )
    # Only a stage's first siblings are corrected. Later layers would cancel the same drift again,
    # and so would two siblings that add to one sum.
    first = [n for n in seen if seen[n].first_sibling == next(iter(seen.values())).first_sibling]
    is_added = len(first) == 1 and all(ranks.gather(floats.is_added(seen[first[0]].layer)))
    added = set(first if is_added else ())
    others = {name: observed for name, observed in seen.items() if name not in added}
    leaders = {n: n if n in added else _first_alike(n, others, quantizers, owners) for n in seen}
    watches = {
        seen[name].layer.module: _Watch(
            seen[name], quantizers[name], floats, name in first, name in added
        )
        for name in dict.fromkeys(leaders.values())
    }
    # Once the stage has what it needs of a batch, the rest of the block need not run.
    once = floats.paired and all(watch.runs_once for watch in watches.values())

    def stop_if_done(origin: Origin) -> None:
        if once and all(watch.done_with == origin.batch for watch in watches.values()):
            raise Stop

    def on_input(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if layer.module in watches:
            watches[layer.module].on_input(x, origin)
            stop_if_done(origin)

    def on_sum(module: nn.Module, total: Tensor) -> None:
        if origin := watches[module].on_sum(total):
            stop_if_done(origin)

    if watches:
        with sums_hooked([seen[name].layer.module for name in added], on_sum):
            block.drifted.replay(on_input)
    hessians = {w.name: w.finished(ranks, owners[w.name]) for w in watches.values()}
    return {name: hessians[leader] for name, leader in leaders.items()}


class _Watch:
    """Sums one layer's Hessian and drift, call by call."""

    def __init__(
        self,
        seen: InputStats,
        inputs: Quantizer,
        floats: FloatInputs,
        corrects: bool,
        is_added: bool,
    ) -> None:
        self.seen, self.inputs, self.floats, self.name = seen, inputs, floats, seen.layer.name
        geometry, like = seen.layer.geometry, seen.sample
        self.hessian = Hessian(geometry.groups, geometry.reduction, like.device)
        if is_added:
            self.hessian.residual_error = like.new_zeros(2, *geometry.shape)
        if corrects and floats.is_kept(seen.layer) and (inputs.rounds or not is_added):
            self.hessian.drift = like.new_zeros(2, geometry.reduction, geometry.reduction)
        self.runs_once = not seen.layer.routed and set(floats.batches[self.name].values()) == {1}
        self.done_with: int | None = None
        """The latest batch in which the layer's call has been seen to its end."""
        self._calls = self._paired = 0
        self._awaiting: tuple[Origin, Tensor, Tensor] | None = None

    def on_input(self, x: Tensor, origin: Origin) -> None:
        seen, hessian, transform = self.seen, self.hessian, self.inputs.transform
        self._calls += 1
        if hessian.residual_error is None:
            self.done_with = origin.batch
        if seen.layer.geometry.spatial:
            if x.numel():
                hessian.update(seen.hessian_rows(transform, x, origin.masks))
            return
        rows, plain = real_rows(x, origin.masks).float(), transform.unrotated()
        damping, centre = seen.damping(rows)[:, None], seen.centre(transform.shift)
        drifted = transform.rotated(self.inputs.fake_quantize(rows))
        centred = (drifted if centre is None else drifted - plain(centre)) * damping
        hessian.update(centred)
        before: Tensor | None = rows  # in a sum, the drift of the input shows by itself
        if hessian.residual_error is None:
            before = self._in_float(self.floats.calls[self.name], rows)
        else:
            self._awaiting = origin, centred, damping
        if hessian.drift is not None and before is not None:
            drift = (plain(before) - drifted).mul_(damping)
            self._add_by_halves(hessian.drift, drift, centred)

    def on_sum(self, total: Tensor) -> Origin | None:
        """Take the sum that the latest call's output went into, and return that call's origin."""
        if self._awaiting is None or self.hessian.residual_error is None:
            return None
        (origin, centred, damping), self._awaiting = self._awaiting, None
        rows, self.done_with = real_rows(total, origin.masks).float(), origin.batch
        if (before := self._in_float(self.floats.sums[self.name], rows)) is not None:
            lack = (before - rows).mul_(damping)
            sizes = lack.norm(dim=1, keepdim=True)  # a stream's first token can be huge
            lack *= (_LOUDEST * sizes.median() / sizes).nan_to_num_(1.0).clamp_(max=1)
            self._add_by_halves(self.hessian.residual_error, lack, centred)
        return origin

    def finished(self, ranks: ProcessGroup, owner: int) -> Hessian:
        """The sums of all ranks. They have no drift unless every call paired with float's."""
        if not all(ranks.gather(self._paired == self._calls == len(self.floats.calls[self.name]))):
            if self.hessian.drift is not None or self.hessian.residual_error is not None:
                warn(
                    f"{self.name} gets no drift correction: after the quantized layers before it, "
                    "the model calls it on other rows than in float"
                )
            self.hessian.drift = self.hessian.residual_error = None
        self.hessian.finish(ranks, owner)
        return self.hessian

    def _add_by_halves(self, sums: Tensor, lack: Tensor, x: Tensor) -> None:
        """Add lackᵀ x for the latest call. Runs of rows go to the two halves in turn."""
        first = self.hessian.rows - len(x)
        for run in range(first // _RUN, -(-self.hessian.rows // _RUN)):
            rows = slice(max(0, run * _RUN - first), (run + 1) * _RUN - first)
            add_product(sums[run % 2][None], lack[rows].T[None], x[rows].T[None])

    def _in_float(self, spooled: Sequence[int | None], rows: Tensor) -> Tensor | None:
        """What the float model had in place of these rows of the latest call, if that is known."""
        index = next(iter(spooled[self._calls - 1 :]), None)
        if index is None or (before := self.floats.spool[index]).shape != rows.shape:
            return None
        self._paired += 1
        return before


def _first_alike(
    name: str,
    seen: Mapping[str, InputStats],
    quantizers: Mapping[str, Quantizer],
    owners: Mapping[str, int],
) -> str:
    """The first layer whose Hessian is this layer's too, and is needed on the same rank."""

    def identity(each: str) -> Any:
        quantizer, layer = quantizers[each], seen[each].layer
        tensors = (quantizer.scale, quantizer.global_scale, *quantizer.transform[:2])
        values = [None if tensor is None else tensor.tolist() for tensor in tensors]
        is_alone = layer.routed or layer.geometry.spatial
        return (
            each if is_alone else (seen[each].first_sibling, layer.settings, owners[each], values)
        )

    own = identity(name)
    return next(other for other in seen if identity(other) == own)
