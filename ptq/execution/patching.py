"""Temporary changes to a model, undone whatever happens."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ptq.execution.batches import require_module
from ptq.execution.paging import on_demand


def twin_of(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors, and stays float when the model is quantized."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients, and no fused attention path that would bypass the layers."""
    require_module(model)
    training = [(module, module.training) for module in model.modules()]
    fastpath = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), on_demand(model):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath)
        for module, was_training in training:
            module.training = was_training


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and similar shortcuts, so that float32 operators use all 24 bits.

    By default, NVIDIA GPUs run float32 convolutions in TF32, which keeps only 11.
    """
    flags: Any = torch.backends
    backends = [flags.cuda.matmul, flags.cudnn.conv, flags.mkldnn.matmul, flags.mkldnn.conv]
    saved = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, saved, strict=True):
            backend.fp32_precision = precision


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """On exit, undo any change that the model made to its own attributes.

    Use this around calls with made-up inputs. On a short input, BigBird permanently switches its
    kind of attention, and dynamic RoPE replaces its frequencies to suit the input's length.
    """
    tables: list[dict[str, Any]] = [
        table
        for module in model.modules()
        for table in (vars(module), module._modules, module._parameters, module._buffers)
    ]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            table.update(content)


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
