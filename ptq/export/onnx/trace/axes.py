"""Deciding which axes of a model's inputs are dynamic, which are tied, and the sizes to trace."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from sympy import nextprime
from torch import Tensor, nn

from ptq.errors import PtqError, listing, nearest
from ptq.execution.batches import Batch, call, named_inputs
from ptq.execution.limits import require_within_limits
from ptq.execution.padding import masked_axes
from ptq.execution.patching import left_as_it_was
from ptq.execution.resizing import Axis, accepts, batch_size, with_axes, with_samples
from ptq.execution.signature import ShapeWatch
from ptq.export.onnx.interface import Shape
from ptq.layers.records import record_of
from ptq.models.past import MASK_AXIS, past_axes, past_groups

UNNAMED = "?"
"""Starts the word of a dynamic axis that the user did not name. Tracing gives it its name."""

_MOST_GROUPS_TO_COMBINE = 4

Group = list[Axis]
"""Axes that are always of one size."""


class Example(NamedTuple):
    """A batch to trace, and the shapes that the file should have."""

    batch: Batch
    shapes: dict[str, Shape]


def parse_shapes(options: Iterable[str]) -> dict[str, Shape]:
    """From the command line's `NAME=1,128` and `NAME=batch,3,height,width`."""
    shapes: dict[str, Shape] = {}
    for option in options:
        name, equals, axes = (part.strip() for part in option.rpartition("="))
        if not (name and equals):
            raise PtqError(f"--shape is NAME=SIZES, such as input_ids=1,128; got {option!r}")
        if name in shapes:
            raise PtqError(f"--shape names {name} twice")
        inside = axes.strip("()[] ").removesuffix(",")
        words = [word.strip() for word in inside.split(",")] if inside else []
        shapes[name] = tuple(int(w) if re.fullmatch(r"[+-]?[0-9]+", w) else w for w in words)
    return checked_shapes(shapes)


def checked_shapes(shapes: Any) -> dict[str, Shape]:
    if not isinstance(shapes, Mapping):
        raise PtqError("shapes maps each input's name to its axes: {'input_ids': (1, 128)}")
    for name, shape in shapes.items():
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise PtqError(f"the shape of {name} has to be a tuple, such as ('batch', 128)")
        for axis in shape:
            is_size = isinstance(axis, int) and not isinstance(axis, bool) and axis > 0
            if not (is_size or (isinstance(axis, str) and axis.isidentifier())):
                raise PtqError(
                    f"the shape of {name} has {axis!r}. An axis is a positive number, which fixes "
                    "it, or a word, which makes it dynamic; commas stand between the axes."
                )
    return {name: tuple(shape) for name, shape in shapes.items()}


def examples_to_trace(
    model: nn.Module, batch: Batch, asked: Mapping[str, Shape], varied: set[Axis]
) -> list[Example]:
    """Examples in order of preference. Each next one is closer to `batch`, and claims less.

    The first has another size for every dynamic axis, and none of 1, since the tracer takes equal
    axes for one and a size of 1 for a constant. Those sizes may lead the model down another branch
    than `batch` does, and the later examples are for that case. `varied` are the axes known to
    vary.
    """
    inputs = named_inputs(model, batch)
    requested = _by_axis(inputs, asked)
    require_within_limits(model, batch, {a: n for a, n in requested.items() if isinstance(n, int)})
    varied = varied & _sizes(inputs).keys()
    dynamic = varied | _usually_dynamic(inputs)
    changed = {a: w for a, w in requested.items() if w != inputs[a[0]].shape[a[1]]}
    enlarged = _without_ones(model, batch, dynamic | changed.keys())
    groups = _groups(model, enlarged, dynamic, requested, varied | changed.keys())

    # A label is the number that fixes an axis, or the word that names it.
    labels: dict[Axis, int | str] = dict(_sizes(inputs))
    for index, group in enumerate(groups):
        unnamed = f"{UNNAMED}{index}" if dynamic.intersection(group) else labels[group[0]]
        shared = next((requested[axis] for axis in group if axis in requested), unnamed)
        labels |= {axis: requested.get(axis, shared) for axis in group}
    if past_axes(inputs):
        labels = _with_mask_over_past(labels, requested)
    shapes = {n: tuple(labels[n, axis] for axis in range(t.dim())) for n, t in inputs.items()}

    enlarged_sizes = _first_sizes(labels, named_inputs(model, enlarged))
    choices = [
        _made_distinct(model, batch, labels, enlarged_sizes),
        enlarged_sizes,
        _first_sizes(labels, inputs),
    ]
    distinct = [sizes for index, sizes in enumerate(choices) if sizes not in choices[:index]]
    examples = [Example(_resized(model, batch, labels, sizes), shapes) for sizes in distinct]
    if changed:
        try:
            with left_as_it_was(model):
                call(model, examples[0].batch, "the example")
        except PtqError as error:
            raise PtqError(f"the shapes do not suit the model: {error}") from error
    return examples


def varied_axes(model: nn.Module, batches: Iterable[Batch]) -> set[Axis]:
    """The axes whose size varied in calibration, or varies among these batches."""
    watch = ShapeWatch()
    for batch in batches:
        watch.see(model, batch)
    signature = record_of(model).signature
    return watch.varied | (signature.varied_axes() if signature else set())


def _by_axis(inputs: Mapping[str, Tensor], asked: Mapping[str, Shape]) -> dict[Axis, int | str]:
    for name, shape in asked.items():
        if name not in inputs:
            names = listing(nearest(str(name), inputs, count=len(inputs)))
            raise PtqError(f"there is a shape for {name!r}, but the model's inputs are {names}")
        if len(shape) != inputs[name].dim():
            raise PtqError(
                f"the shape of {name} has {len(shape)} axes, and the input has "
                f"{inputs[name].dim()}: {list(inputs[name].shape)}"
            )
    return {(name, axis): size for name, shape in asked.items() for axis, size in enumerate(shape)}


def _sizes(inputs: Mapping[str, Tensor]) -> dict[Axis, int]:
    return {(name, axis): n for name, t in inputs.items() for axis, n in enumerate(t.shape)}


def _usually_dynamic(inputs: Mapping[str, Tensor]) -> set[Axis]:
    """Batch and sequence; not an image's size. The tracer fixes any that the model constrains."""
    if past_axes(inputs):
        return {axis for group in past_groups(inputs) for axis in group}
    return {(n, axis) for n, axis in _sizes(inputs) if axis < 1 + (inputs[n].dim() in (2, 3))}


def _without_ones(model: nn.Module, batch: Batch, axes: set[Axis]) -> Batch:
    """The batch with more than 1 along these axes, where the model allows that."""
    if not axes or past_axes(named_inputs(model, batch)):
        return batch
    if batch_size(batch) == 1 and accepts(model, wider := with_samples(batch, 2)):
        batch = wider
    ones = [a for a, size in _sizes(named_inputs(model, batch)).items() if size == 1 and a[1]]
    wanted = [axis for axis in ones if axis in axes]
    for some in (wanted, *([axis] for axis in wanted if len(wanted) > 1)):
        longer = with_axes(model, batch, dict.fromkeys(some, 3))
        if some and accepts(model, longer):
            batch = longer
            if some is wanted:
                break
    return batch


def _groups(
    model: nn.Module,
    batch: Batch,
    dynamic: set[Axis],
    requested: Mapping[Axis, int | str],
    leading: set[Axis],
) -> list[Group]:
    """A mask goes with its input. Other axes of one size are tied if the model fails otherwise.

    Any axis may have to follow one of the `leading` axes, though it would be fixed on its own.
    """
    inputs = named_inputs(model, batch)
    if past_axes(inputs):
        return past_groups(inputs)
    sizes, leaders = _sizes(inputs), masked_axes(inputs)
    moving = {sizes[axis] for axis in leading}
    pools: dict[int, dict[Axis, Group]] = defaultdict(lambda: defaultdict(list))
    for axis, size in sizes.items():
        if axis in dynamic or leaders.get(axis) in dynamic or size in moving:
            pools[size][leaders.get(axis, axis)].append(axis)
    groups = []
    for size, pool in pools.items():
        members = list(pool.values())
        settled = all(requested.keys() & set(group) for group in members)
        if len(members) == 1 or settled:
            groups += members
        else:
            asked = [requested.get(axis) for group in members for axis in group]
            # A prime, so that a reshape inside the model does not take the wrong size by luck.
            others = [int(nextprime(size + 1)), 2 * size]
            others += [n for n in asked if isinstance(n, int) and n != size][:1]
            groups += _tied_by_trial(model, batch, members, others)
    return groups


def _tied_by_trial(
    model: nn.Module, batch: Batch, groups: list[Group], sizes: list[int]
) -> list[Group]:
    """Join groups into the smallest sets that the model lets change size on their own."""

    def moves(axes: Group, size: int) -> bool:
        return accepts(model, with_axes(model, batch, dict.fromkeys(axes, size)))

    found: list[Group] = []
    for size in sizes:
        # Past a few groups there are too many sets to try: only each alone, and all together.
        many = len(groups) > _MOST_GROUPS_TO_COMBINE
        for count in (1, 0) if many else range(1, len(groups) + 1):
            for some in combinations(groups, count or len(groups)):
                axes = [axis for group in some for axis in group]
                if axes and all(group in groups for group in some) and moves(axes, size):
                    found.append(axes)
                    groups = [group for group in groups if group not in some]
        # A reshape may let one of two tied axes through by luck. The other then moves only with it.
        for group in list(groups):
            if partner := next((axes for axes in found if moves(axes + group, size)), None):
                partner += group
                groups.remove(group)
    by_place: dict[int, Group] = defaultdict(list)  # no trial moved these, so go by their place
    for group in groups:
        by_place[group[0][1]] += group
    return found + list(by_place.values())


def _first_sizes(labels: Mapping[Axis, int | str], inputs: Mapping[str, Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for axis, size in _sizes(inputs).items():
        if isinstance(word := labels[axis], str):
            sizes.setdefault(word, size)
    return sizes


def _made_distinct(
    model: nn.Module, batch: Batch, labels: Mapping[Axis, int | str], sizes: dict[str, int]
) -> dict[str, int]:
    """The sizes with no two words equal, where the model allows that."""
    for index, word in enumerate(sizes):
        size = sizes[word]
        if size > 1 and size in list(sizes.values())[:index]:
            for other in (size - 1, size + 1, size + 2, 2 * size):
                trial = sizes | {word: other}
                is_new = other > 1 and other not in sizes.values()
                if is_new and accepts(model, _resized(model, batch, labels, trial)):
                    sizes = trial
                    break
    return sizes


def _resized(
    model: nn.Module, batch: Batch, labels: Mapping[Axis, int | str], sizes: Mapping[str, int]
) -> Batch:
    wanted = {axis: sizes[n] if isinstance(n, str) else n for axis, n in labels.items()}
    if earlier := past_axes(named_inputs(model, batch)):
        wanted[MASK_AXIS] = wanted["input_ids", 1] + wanted[earlier[0]]
    return with_axes(model, batch, wanted)


def _with_mask_over_past(
    labels: dict[Axis, int | str], requested: Mapping[Axis, int | str]
) -> dict[Axis, int | str]:
    """A decoder's mask covers the past and the new tokens, so two of them fix the third."""
    earlier = past_axes([name for name, axis in labels if axis == 2])
    new, past, total = labels["input_ids", 1], labels[earlier[0]], requested.get(MASK_AXIS)
    if isinstance(total, int) and isinstance(new, int) and not requested.keys() & set(earlier):
        past = total - new
    if isinstance(new, int) and isinstance(past, int) and past >= 0 and total in (None, new + past):
        return labels | dict.fromkeys(earlier, past) | {MASK_AXIS: new + past}
    if isinstance(total, int):
        raise PtqError(
            "attention_mask covers the past and the new tokens. To fix its length, fix that of "
            "input_ids too, and let the two add up."
        )
    return labels
