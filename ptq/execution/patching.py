"""Temporary changes to a model, undone whatever happens."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ptq.execution.batches import require_module
from ptq.execution.paging import on_demand, source_of
from ptq.execution.placement import take_over
from ptq.execution.precision import without_autocast

_SMALL_BUFFER = 2**14  # in elements
_CONTAINERS = {dict, OrderedDict, list, set}


def twin_of(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors, and stays float when the model is quantized."""
    hooks = [vars(module).get("_hf_hook") for module in model.modules()]  # with offloaded weights
    twin = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers(), *hooks)})
    take_over(twin)
    return twin


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients, no autocast, and no fused attention that bypasses the layers.

    What the model does to itself meanwhile is undone, as by `left_as_it_was`. ptq's own layers are
    exempt, since they keep what is measured on them.
    """
    require_module(model)
    foreign = [m for m in model.modules() if not type(m).__module__.startswith("ptq.")]
    training = [(module, module.training) for module in model.modules()]
    fastpath = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with _restored(foreign), torch.no_grad(), without_autocast(), on_demand(model):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath)
        for module, was_training in training:
            module.training = was_training


def left_as_it_was(model: nn.Module) -> AbstractContextManager[None]:
    """On exit, undo any change that the model made to its own attributes.

    Use this around calls with made-up inputs. On a short input, BigBird permanently switches its
    kind of attention, and dynamic RoPE replaces its frequencies to suit the input's length.

    Weights are too large to keep a copy of. If the model changes one in place, as RWKV does on its
    first call, nothing is undone, because its attributes are how it remembers that change.
    """
    return _restored(list(model.modules()))


def undone(model: nn.Module) -> AbstractContextManager[None]:
    """On exit, put back every module, parameter and hook that the model had on entry."""
    return _restored(list(model.modules()), always=True)


@contextmanager
def seeded() -> Iterator[None]:
    """Draw the same random numbers each time, and leave the caller's generators as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, device_type="cuda"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(0)
        yield


@contextmanager
def _restored(modules: list[nn.Module], always: bool = False) -> Iterator[None]:
    # A module's own dicts, lists and sets hold its children, tensors and hooks, and any caches.
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for table in containers for v in table.values() if type(v) in _CONTAINERS]
    contents = [container.copy() if container else () for container in containers]
    weights = [p for module in modules for p in module._parameters.values() if p is not None]
    stamps = list(map(_stamp, weights))
    buffers = (b for module in modules for b in module._buffers.values() if b is not None)
    values = [(b, _stamp(b), b.clone()) for b in buffers if _is_cheap_to_copy(b)]
    try:
        yield
    finally:
        if always or list(map(_stamp, weights)) == stamps:
            for container, content in zip(containers, contents, strict=True):
                container.clear()
                (container.extend if type(container) is list else container.update)(content)
            for buffer, stamp, value in values:
                if _stamp(buffer) != stamp:
                    buffer.data = value


def _stamp(tensor: Tensor) -> Any:
    """Something that changes when the tensor is initialized, moved, or written to in place."""
    if nn.parameter.is_lazy(tensor):
        return None
    return tensor.device, tensor.dtype, 0 if tensor.is_inference() else tensor._version


def _is_cheap_to_copy(buffer: Tensor) -> bool:
    has_values = not (nn.parameter.is_lazy(buffer) or source_of(buffer))
    return has_values and buffer.numel() <= _SMALL_BUFFER


@contextmanager
def patched(
    method: str, replacements: Iterable[tuple[nn.Module, Callable[..., Any]]]
) -> Iterator[None]:
    """Replace a method on some module instances."""
    saved = []
    try:
        for module, replacement in replacements:
            saved.append((module, vars(module).get(method)))
            vars(module)[method] = replacement
        yield
    finally:
        for module, own in reversed(saved):
            if own is None:
                vars(module).pop(method, None)
            else:
                vars(module)[method] = own
