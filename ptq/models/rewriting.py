"""Refusing a model that changes its own weights when it is called.

RWKV divides some of its weights on its first call, and notes that in an attribute. A checkpoint or
an export holds the weights without that note, so whatever loads them would divide them again.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.paging import source_of
from ptq.models.architecture import skeleton_of
from ptq.models.hugging_face import is_transformers_model, quiet


def watch_weights(model: nn.Module) -> Callable[[], None]:
    """Return a function that raises if the model has changed its weights since this call.

    It goes by their values, because a write to `.data` leaves no other trace. An embedding with
    `max_norm` is exempt: to renormalize its rows twice does no harm.
    """
    _refuse_if_already_rewritten(model)
    exempt = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm}
    weights = {n: p for n, p in model.named_parameters() if not (source_of(p) or id(p) in exempt)}
    sums = {name: _checksum(weight) for name, weight in weights.items()}

    def check() -> None:
        now = dict(model.named_parameters())
        if changed := [n for n in sums if _checksum(now.get(n, weights[n])) != sums[n]]:
            raise _refusal(changed)

    return check


def _checksum(weight: nn.Parameter) -> int:
    """The sum of the weight's bits, read as integers. It is exact, and holds for NaN too."""
    integers = {1: torch.uint8, 2: torch.int16}.get(weight.element_size(), torch.int32)
    pieces = weight.detach().contiguous().flatten().view(integers).split(2**20)
    return int(sum(piece.sum() for piece in pieces))  # in pieces, as each is widened to 64 bits


def _refuse_if_already_rewritten(model: Any) -> None:
    """A model that was called before it came here may be done with rewriting, and have noted that.

    So if it has a flag that differs from a new model's, a new one is called, to see if it writes.
    That one has no memory for its weights.
    """

    def flags(each: nn.Module) -> set[str]:
        own = ((n, k, v) for n, module in each.named_modules() for k, v in vars(module).items())
        return {f"{n}.{k}" for n, k, v in own if v is True and k[0] != "_" and k != "training"}

    if not (is_transformers_model(model) and flags(model)):
        return
    try:
        fresh = skeleton_of(model).eval()
    except Exception:  # its config alone does not build it, so no checkpoint will either
        return
    if flags(model) <= flags(fresh):
        return
    versions = {name: weight._version for name, weight in fresh.named_parameters()}
    with quiet(), torch.no_grad(), suppress(Exception):  # with no values, it may not get far
        fresh(**{name: tensor.to("meta") for name, tensor in fresh.dummy_inputs.items()})
    if changed := [
        n for n, weight in fresh.named_parameters() if weight._version != versions.get(n)
    ]:
        raise _refusal(changed)


def _refusal(names: list[str]) -> PtqError:
    return PtqError(
        f"the model rewrites its own weights when it is called ({listing(names, 3)}), so a saved "
        "copy would not compute the same. Turn that off and load the model again: for RWKV, set "
        "rescale_every to 0 in its config."
    )
