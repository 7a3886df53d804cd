"""Merging a BatchNorm2d into the convolution that feeds it and nothing else."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.transform.proof import Edits, edited, keeps_output, proven, tied_modules
from ptq.calibrate.walk.calls import Calls, Run
from ptq.execution.batches import float_dtype_of
from ptq.execution.hooks import inputs_hooked, outputs_hooked
from ptq.execution.paging import own_tensors, resident
from ptq.execution.patching import patched
from ptq.execution.placement import has_foreign_hooks

# The tolerance is widened by this factor: merged weights' rounding grows through a deep model.
_SLACK = 10

Pairs = Mapping[Any, Any]
"""Convolutions, each with its BatchNorm2d."""


def mergeable_norms(layers: Sequence[Candidate], calls: Calls) -> Pairs:
    """Those that the layers' settings ask for, and that keep the output on every batch."""
    asked = [c for c in layers if c.settings.fold_batchnorm or c.settings.smoothing.fold]
    tied = tied_modules(calls.model) if asked else set()
    convs = [c.module for c in asked if c.geometry.op == "conv2d" and c.module not in tied]
    found = _find_pairs(calls.model, convs, calls.run_first).items()
    sound = proven(
        list(found),
        lambda some: partial(norms_merged, dict(some)),
        lambda: ((run, run()) for run in calls.runs()),
        calls.ranks,
        float_dtype_of(calls.model),
        _SLACK,
    )
    return dict(sound)


@contextmanager
def norms_merged(pairs: Pairs) -> Iterator[None]:
    """Give each convolution its norm's scale and shift, and let the norm pass its input through."""
    edits: Edits = {}
    with resident(own_tensors(pairs)):
        for conv, norm in pairs.items():
            scale = (norm.running_var.double() + norm.eps).rsqrt()
            scale = scale * norm.weight if norm.affine else scale
            bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean.double()) * scale
            edits[conv, "weight"] = conv.weight * scale.reshape(-1, 1, 1, 1)
            edits[conv, "bias"] = bias if norm.bias is None else bias + norm.bias
    with edited(edits), patched("forward", [(norm, lambda x: x) for norm in pairs.values()]):
        yield


def _find_pairs(model: nn.Module, convs: Sequence[nn.Module], run: Run) -> Pairs:
    """The convolutions whose output goes to one BatchNorm2d and nowhere else, with those norms."""
    norms = [m for m in model.modules() if type(m) is nn.BatchNorm2d and _is_plain(m)]
    if not convs or not norms:
        return {}
    pairs: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()
    latest: dict[nn.Module, Tensor] = {}

    def after_conv(conv: nn.Module, output: Tensor) -> None:
        calls[conv] += 1
        latest[conv] = output

    def before_norm(norm: nn.Module, x: Tensor) -> None:
        calls[norm] += 1
        for conv in [conv for conv, output in latest.items() if x is output]:
            pairs[conv] = norm
            del latest[conv]

    with outputs_hooked(convs, after_conv), inputs_hooked(norms, before_norm):
        expected = run()
    pairs = {conv: norm for conv, norm in pairs.items() if calls[conv] == calls[norm] == 1}
    if _exclusive(pairs, run, expected):
        return pairs
    return {conv: norm for conv, norm in pairs.items() if _exclusive({conv: norm}, run, expected)}


def _is_plain(norm: nn.BatchNorm2d) -> bool:
    return norm.running_var is not None and not (has_foreign_hooks(norm) or "forward" in vars(norm))


def _exclusive(pairs: Pairs, run: Run, expected: Any) -> bool:
    """Whether each convolution's output is used by its norm alone.

    The output is replaced by NaN, and only the norm gets the real values. Any other use of it then
    changes the model's output.
    """
    kept: dict[nn.Module, Tensor] = {}

    def withhold(conv: nn.Module, output: Tensor) -> Tensor:
        kept[pairs[conv]] = output
        return torch.full_like(output, torch.nan)

    @contextmanager
    def withheld() -> Iterator[None]:
        with (
            outputs_hooked(pairs, withhold),
            inputs_hooked(pairs.values(), lambda m, _: kept.pop(m)),
        ):
            yield

    return keeps_output(run, withheld(), expected, torch.float32, slack=0.01)
