"""Refusing a model that changes its own weights when it is called.

RWKV divides some of its weights on its first call, and notes that in an attribute. A checkpoint or
an export holds the weights without that note, so whatever loads them would divide them again.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.paging import source_of
from ptq.models.architecture import skeleton_of
from ptq.models.hugging_face import is_transformers_model, quiet

# The attributes that transformers itself sets, as it loads or calls a model.
_BOOKKEEPING = ("_is_hf", "_hf", "_output_capturing", "_use_kernels")


def watch_weights(
    model: nn.Module, layers: Iterable[nn.Module]
) -> Callable[[Callable[[], Any]], None]:
    """Return a check that raises if the model has rewritten its weights since this call.

    The check takes a function that runs the model. A rewrite such as a clamp does no harm: another
    call changes nothing, and no flag notes it. In one of `layers`, which are about to be quantized,
    even that is refused. Weights go by their values, as a write to `.data` leaves no other trace.
    """
    _refuse_if_already_rewritten(model)

    def checksums() -> dict[str, int]:
        return {name: _checksum(p) for name, p in model.named_parameters() if not source_of(p)}

    before, flags, quantized = checksums(), _flags(model), {id(m.weight) for m in layers}

    def check(run: Callable[[], Any]) -> None:
        after = checksums()
        if changed := [name for name in before if after.get(name) != before[name]]:
            run()
            is_stored = any(id(p) in quantized for n, p in model.named_parameters() if n in changed)
            if is_stored or _flags(model) != flags or checksums() != after:
                raise _refusal(changed)

    return check


def _flags(model: nn.Module) -> set[str]:
    """The dotted names of the attributes that are True."""
    own = ((n, k, v) for n, module in model.named_modules() for k, v in vars(module).items())
    flags = ((name, key) for name, key, value in own if value is True and key != "training")
    return {f"{name}.{key}" for name, key in flags if not key.startswith(_BOOKKEEPING)}


def _checksum(weight: nn.Parameter) -> int:
    """The sum of the weight's bits, read as integers. It is exact, and holds for NaN too.

    Half precision is widened first. Some routers do that to themselves, which changes no value.
    """
    pieces = weight.detach().contiguous().flatten().split(2**20)  # as each is widened to 64 bits
    wide = (piece.float() if piece.element_size() < 4 else piece for piece in pieces)
    return int(sum(piece.view(torch.int32).sum() for piece in wide))


def _refuse_if_already_rewritten(model: Any) -> None:
    """A model that was called before it came here may be done with rewriting, and have noted that.

    So if it has a flag that differs from a new model's, a new one is called, to see if it writes.
    That one has no memory for its weights.
    """

    if not (is_transformers_model(model) and _flags(model)):
        return
    try:
        fresh = skeleton_of(model).eval()
    except Exception:  # its config alone does not build it, so no checkpoint will either
        return
    if _flags(model) <= _flags(fresh):
        return
    versions = {name: weight._version for name, weight in fresh.named_parameters()}
    with quiet(), torch.no_grad(), suppress(Exception):  # with no values, it may not get far
        fresh(**{name: tensor.to("meta") for name, tensor in fresh.dummy_inputs.items()})
    if changed := [n for n, p in fresh.named_parameters() if p._version != versions.get(n)]:
        raise _refusal(changed)


def _refusal(names: list[str]) -> PtqError:
    return PtqError(
        f"the model rewrites its own weights when it is called ({listing(names, 3)}), so a saved "
        "copy would not compute the same. Turn that off and load the model again: for RWKV, set "
        "rescale_every to 0 in its config."
    )
