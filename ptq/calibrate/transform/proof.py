"""Changing a float model's parameters, and checking that its outputs stay as they were."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ptq.calibrate.walk.calls import Calls, Run
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.errors import PtqError, listing
from ptq.execution.batches import float_dtype_of, named_tensors
from ptq.execution.choices import RecordedChoices
from ptq.execution.patching import inference, seeded, undone
from ptq.execution.precision import full_precision
from ptq.layers import swap_layers
from ptq.layers.experts import Experts

Edits = dict[tuple[nn.Module, str], Tensor]
"""New values of parameters, by module and name."""
Change = TypeVar("Change")


def apply(edits: Edits) -> None:
    """Replace the parameters. The old tensors, which a copy may share, stay intact."""
    for (module, name), tensor in edits.items():
        weight: Any = module.weight
        module._parameters[name] = nn.Parameter(tensor.to(weight.dtype), weight.requires_grad)


@contextmanager
def edited(edits: Edits) -> Iterator[None]:
    """Apply the edits while this is open, and put the old parameters back afterwards."""
    saved = [(module, name, module._parameters[name]) for module, name in edits]
    try:
        apply(edits)
        yield
    finally:
        for module, name, parameter in saved:
            module._parameters[name] = parameter


def tied_modules(model: nn.Module) -> set[nn.Module]:
    """The modules unsafe to edit: those that share a parameter, or that are parametrized."""
    held = [(m, id(p)) for m in model.modules() for p in m.parameters(recurse=False)]
    holders = Counter(parameter for _, parameter in held)
    computed = {module for module in model.modules() if is_parametrized(module)}
    return computed | {module for module, parameter in held if holders[parameter] > 1}


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that counts as mere rounding in this dtype."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def keeps_output(
    run: Run,
    change: AbstractContextManager[Any],
    expected: Any,
    dtype: torch.dtype,
    slack: float = 1.0,
) -> bool:
    """Whether `run()` gives the same inside the context `change`. False if it fails.

    `expected` is what it gives outside, or None if that is not known yet. `dtype` is the model's.

    Rounding may break a tie another way, as between two experts for a token. So before a change is
    rejected, the unchanged model is run with its ties broken as the changed one broke them.
    """
    choices = RecordedChoices()
    try:
        with change, choices.recording():
            found = run()
        same = expected is not None and unchanged(found, expected, dtype, slack)
        if same or (expected is not None and not choices.made):
            return same
        with choices.followed(slack * tolerance(dtype)):
            expected = run()
    except PtqError:
        return False
    return unchanged(found, expected, dtype, slack)


def require_unchanged_by(stand_ins: Mapping[nn.Module, nn.Module], calls: Calls) -> None:
    """Raise unless the model gives the same with its own modules as with these stand-ins.

    It may use more of a module than its forward. Experts have been tried on their own, and a
    user's function is not run just for this.
    """
    model = calls.model
    originals = {new: old for old, new in stand_ins.items() if not isinstance(new, Experts)}
    if not originals or calls.function:
        return

    def run() -> Any:
        with seeded():
            return calls.run_first()

    with inference(model), full_precision():
        with undone(model):
            swap_layers(model, originals)
            expected = run()
        if not keeps_output(run, nullcontext(), expected, float_dtype_of(model), slack=10):
            names = [name for name, module in model.named_modules() if module in originals]
            raise PtqError(
                f"the model does not give the same once {listing(names, 3)} are rebuilt from plain "
                "layers. It may read their parameters itself. `exclude` them in the recipe."
            )


def proven(
    changes: Sequence[Change],
    applier: Callable[[list[Change]], Callable[[], AbstractContextManager[Any]]],
    runs_with_outputs: Callable[[], Iterable[tuple[Run, Any]]],
    ranks: ProcessGroup,
    dtype: torch.dtype,
    slack: float = 1.0,
) -> list[Change]:
    """Those of the changes that together keep the output, on every batch of every rank.

    Changes are found on the first batch, and a later one may take another branch. `applier` takes
    some changes, and returns a function that applies them for one `with` block.
    """
    if not changes:
        return []
    kept, applied = list(range(len(changes))), applier(list(changes))
    for run, expected in runs_with_outputs():
        if kept and not keeps_output(run, applied(), expected, dtype, slack):
            suspects, kept = kept, []
            for index in suspects:
                trial = applier([changes[i] for i in (*kept, index)])
                if keeps_output(run, trial(), expected, dtype, slack):
                    kept.append(index)
            applied = applier([changes[i] for i in kept])
    parts = ranks.gather(kept)
    sound = [change for i, change in enumerate(changes) if all(i in part for part in parts)]
    is_whole = len(sound) == len(changes)
    return sound if is_whole else proven(sound, applier, runs_with_outputs, ranks, dtype, slack)


def unchanged(found: Any, expected: Any, dtype: torch.dtype, slack: float = 1.0) -> bool:
    """Whether two results differ by no more than rounding, in a model of this dtype.

    Every token is measured on its own, since one huge token would hide a change in all the others.
    """
    new, old = named_tensors(found), named_tensors(expected)
    if not old or {k: t.shape for k, t in new.items()} != {k: t.shape for k, t in old.items()}:
        return False
    for name, before in old.items():
        if not before.is_floating_point() or not before.numel():
            if not torch.equal(new[name], before):
                return False
            continue
        a, b = (
            t.float().flatten(1) if t.dim() > 3 else torch.atleast_1d(t.float())
            for t in (new[name], before)
        )
        error, size = (a - b).norm(dim=-1), b.norm(dim=-1)
        if not size.isfinite().all():  # such as masked scores. This is several times slower
            error = torch.where(a == b, 0, a - b).norm(dim=-1)
            size = b.nan_to_num(0, 0, 0).norm(dim=-1)
        allowed = slack * max(tolerance(dtype), tolerance(before.dtype))  # logits are often widened
        if not (error <= allowed * size.clamp(min=size.median())).all():
            return False
    return True
