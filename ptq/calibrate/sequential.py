"""Solving each layer on the inputs that it will really get, to give what the float layer gave.

Those inputs have *drifted*: the quantized layers before it have added their errors, and so has its
own input quantizer. The part of that drift which is a linear function of the drifted input can be
cancelled by changing the weight, before it is rounded.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ptq.calibrate.blocks import Block, Origin
from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observers import Hessian
from ptq.calibrate.observing import Observed, operands
from ptq.calibrate.ranks import ProcessGroup
from ptq.execution.hooks import Stop
from ptq.execution.padding import real_rows
from ptq.execution.spool import Spool
from ptq.numerics.quantizer import Quantizer

# Each stage runs the block once more. A transformer's block has four, and a whole model has many.
_MOST_STAGES = 8


class FloatInputs:
    """What each sequential layer got in the float model, to compare its drifted inputs with."""

    def __init__(self, paired: bool) -> None:
        """`paired` says that the block will get the same data again. A user's function may not."""
        self.paired, self.spool = paired, Spool()
        self.calls: dict[str, list[int | None]] = defaultdict(list)
        """For each layer, in the order that they first ran: where each call's input is spooled."""
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)
        """How often each layer ran in each batch."""
        self.masks: dict[int, list[Tensor]] = {}
        """Each batch's token masks, as the block's first layer had them."""
        self._latest: Tensor | None = None

    def __call__(self, layer: Candidate, x: Tensor, origin: Origin) -> None:
        self.masks.setdefault(origin.batch, origin.masks)
        # An expert's rows cannot be paired, since drift can route other tokens to it.
        is_plain = self.paired and not (layer.routed or layer.geometry.spatial)
        if (kept := is_plain and layer.settings.weights.sequential) and x is not self._latest:
            self.spool.append(real_rows(x, origin.masks))
            self._latest = x  # siblings get the very same tensor
        self.calls[layer.name].append(len(self.spool) - 1 if kept else None)
        self.batches[layer.name][origin.batch] += 1


def stages(seen: Mapping[str, Observed], order: Sequence[str]) -> list[list[str]]:
    """Split the layers into the sets to solve one after another. `order` is how they ran.

    Siblings go together, and so does the same projection of all of a module's experts.
    """
    groups: dict[Any, list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for name in (*order, *seen) if name in seen):
        key = seen[name].first_sibling
        groups[tuple(name.rsplit(".", 2)[::2]) if seen[name].layer.routed else key].append(name)
    ordered, size = list(groups.values()), -(-len(groups) // _MOST_STAGES)
    runs = (ordered[start : start + size] for start in range(0, len(ordered), size or 1))
    return [[name for group in run for name in group] for run in runs]


def observe_drifted(
    block: Block,
    seen: Mapping[str, Observed],
    quantizers: Mapping[str, Quantizer],
    floats: FloatInputs,
    ranks: ProcessGroup,
    owners: Mapping[str, int],
) -> dict[str, Hessian]:
    """The Hessians of one stage's layers, `seen`, with the earlier stages standing in quantized."""
    leaders = {name: _first_alike(name, seen, quantizers, owners) for name in seen}
    hessians, calls = dict[str, Hessian](), Counter[str]()
    for name in dict.fromkeys(leaders.values()):
        geometry, device = seen[name].layer.geometry, seen[name].sample.device
        hessians[name] = Hessian(geometry.groups, geometry.reduction, device)
        if all(ranks.gather(None not in floats.calls[name])):
            hessians[name].drift = hessians[name].sum[0].clone()
    unpaired = set[str]()
    # Once the stage has its inputs, the rest of the block need not run.
    once = floats.paired and not any(seen[name].layer.routed for name in hessians)
    once = once and all(set(floats.batches[name].values()) == {1} for name in hessians)
    reached: dict[int, set[str]] = defaultdict(set)

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if (name := layer.name) not in hessians:
            return
        calls[name] += 1
        index = next(iter(floats.calls[name][calls[name] - 1 :]), None)
        before = None if index is None else floats.spool[index]
        if x.numel() and not _update(
            hessians[name], seen[name], quantizers[name], x, origin, before
        ):
            unpaired.add(name)
        reached[origin.batch].add(name)
        if once and len(reached[origin.batch]) == len(hessians):
            raise Stop

    if hessians:
        block.drifted.replay(observe)
    unpaired |= {name for name in hessians if calls[name] != len(floats.calls[name])}
    for name in set().union(*ranks.gather(unpaired)):
        hessians[name].drift = None
    for name, hessian in hessians.items():
        hessian.finish(ranks, owners[name])
    return {name: hessians[leader] for name, leader in leaders.items()}


def _update(
    hessian: Hessian,
    seen: Observed,
    quantizer: Quantizer,
    x: Tensor,
    origin: Origin,
    before: Tensor | None,
) -> bool:
    """Add one call's input. Returns whether its rows pair with those of the float model, `before`."""
    if seen.layer.geometry.spatial:
        hessian.update(operands(seen, quantizer.transform, x, origin))
        return False
    rows, transform = real_rows(x, origin.masks).float(), quantizer.transform.unrotated()
    if not len(rows):
        return True
    damping = seen.damping(rows)[:, None]
    drifted = quantizer.transform.rotated(quantizer.fake_quantize(rows))
    centre = seen.centre(transform.shift)
    centred = (drifted if centre is None else drifted - transform(centre)) * damping
    hessian.update(centred)
    if hessian.drift is None or before is None or before.shape != rows.shape:
        return False
    hessian.drift.addmm_(((transform(before) - drifted) * damping).T, centred)
    return True


def _first_alike(
    name: str,
    seen: Mapping[str, Observed],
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
