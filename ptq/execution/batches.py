"""A batch is one call's arguments. This module reads them, names them and makes the call."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, cause

Batches = Iterable[Any] | Callable[[Any], Any]
"""An iterable of batches, or a function that takes the model and runs it."""


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class GraphInput(NamedTuple):
    """What an ONNX graph declares of one input. None is a dynamic size, or an unknown shape."""

    dtype: torch.dtype
    shape: tuple[int | None, ...] | None

    def admits(self, shape: tuple[int, ...]) -> bool:
        own = shape if self.shape is None else self.shape
        return len(own) == len(shape) and all(
            a in (None, b) for a, b in zip(own, shape, strict=True)
        )


GRAPH_INPUTS = "_ptq_graph_inputs"


def graph_inputs(model: nn.Module) -> dict[str, GraphInput]:
    """For a model that came from an ONNX file, its inputs in order. Empty for any other."""
    return vars(model).get(GRAPH_INPUTS, {})


def is_graph(model: Any) -> bool:
    return isinstance(model, nn.Module) and GRAPH_INPUTS in vars(model)


def as_batch(item: Any) -> Batch:
    if isinstance(item, Batch):
        return item
    if isinstance(item, Tensor):
        return Batch((item,), {})
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    if isinstance(item, tuple | list):
        return Batch(tuple(item), {})
    raise PtqError(
        f"a batch is a tensor, a tuple or list of arguments, or a mapping of keyword arguments, "
        f"not {type(item).__name__}"
    )


def as_batches(batches: Any) -> Iterator[Batch]:
    if isinstance(batches, Tensor | Mapping):
        raise PtqError("batches is a single batch. Put it in a list: [batch]")
    is_iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if isinstance(batches, str) or not is_iterable:
        raise PtqError(
            f"batches is an iterable of batches or a function of the model, "
            f"not {type(batches).__name__}"
        )
    return map(as_batch, batches)


def calls_watched(model: nn.Module, watch: Callable[[Batch], Any]) -> AbstractContextManager[Any]:
    """While this is open, pass the arguments of each call of the model to `watch`."""

    def on_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        watch(Batch(args, kwargs))

    return model.register_forward_pre_hook(on_call, with_kwargs=True)


@contextmanager
def calls_recorded(model: nn.Module) -> Iterator[list[Batch]]:
    """Collect copies of the arguments that the model is called with."""
    batches: list[Batch] = []
    with calls_watched(model, lambda batch: batches.append(map_leaves(Tensor.clone, batch))):
        yield batches


def collected(model: nn.Module, batches: Batches) -> Iterable[Batch]:
    """The batches as `Batch`es. If `batches` is a function, run it and record its model calls."""
    if not callable(batches):
        each = as_batches(batches)
        return list(each) if isinstance(batches, list | tuple) else each
    calls: list[Batch | None] = []
    with calls_watched(model, lambda batch: calls.append(replayable(batch))):
        batches(model)
    return [batch for batch in calls if batch is not None]


def replayable(batch: Batch) -> Batch | None:
    """A copy of a call that is being made, to run again later. None for a step of generation.

    Each call changes its cache. So only a prompt can be run again, and that without its cache.
    """
    caches = {k: v for k, v in batch.kwargs.items() if hasattr(v, "get_seq_length")}
    if any(cache.get_seq_length() for cache in caches.values()):
        return None
    dropped = (*caches, "use_cache", "logits_to_keep") if caches else ()
    kwargs = {key: value for key, value in batch.kwargs.items() if key not in dropped}
    return map_leaves(Tensor.clone, Batch(batch.args, kwargs))


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type = Tensor) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each leaf of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item, kind) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = {key: map_leaves(function, value, kind) for key, value in tree.items()}
        return type(tree)(**mapped) if is_dataclass(tree) else mapped
    return tree


def named_tensors(tree: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in a nested value, under dotted names, in the order `map_leaves` visits them."""
    if isinstance(tree, Tensor):
        return {name: tree}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, tuple | list):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif is_dataclass(tree):
        items = [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    found: dict[str, Tensor] = {}
    for key, value in items:
        found |= named_tensors(value, f"{name}.{key}" if name else str(key))
    return found


def named_inputs(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The batch's tensors under the names that the model's forward gives them."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += graph_inputs(model)
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    names += [f"{rest}.{i}" for i in range(len(batch.args))]
    return named_tensors(dict(zip(names, batch.args, strict=False)) | batch.kwargs)


def with_tensors(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """The batch with its tensors replaced, in the order of `named_inputs`."""
    replacements = iter(tensors)
    return map_leaves(lambda _: next(replacements), batch)


def named_outputs(result: Any) -> dict[str, Tensor]:
    """A model's tensor outputs under their own names, without its cache."""
    unnamed = isinstance(result, Tensor | tuple | list) and not hasattr(result, "_fields")
    outputs = named_tensors(result, "output" if unnamed else "")
    return {name: t for name, t in outputs.items() if not name.startswith("past_key_values")}


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PtqError(f"the model has to be a torch.nn.Module, not {type(model).__name__}")


def device_of(model: nn.Module) -> torch.device:
    """Where the model's first tensor with values is. An offloaded one has none between calls."""
    tensors = chain(model.parameters(), model.buffers())
    return next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))


def float_dtype_of(model: nn.Module) -> torch.dtype:
    """The dtype of the first float parameter, else of the first quantized layer, else float32."""
    dtypes = chain(
        (
            vars(m).get("float_dtype", p.dtype)  # a quantized layer's bias may be wider than it
            for m in model.modules()
            for p in m.parameters(recurse=False)
            if p.is_floating_point()
        ),
        (vars(m)["float_dtype"] for m in model.modules() if "float_dtype" in vars(m)),
    )
    return next(dtypes, torch.float32)


def forward(model: nn.Module, batch: Batch) -> Any:
    """Call the model on the batch, by default with a Hugging Face decoder's KV cache off."""
    caches = getattr(getattr(model, "config", None), "use_cache", False)
    if caches and "use_cache" in inspect.signature(model.forward).parameters:
        return model(*batch.args, **({"use_cache": False} | batch.kwargs))
    return model(*batch.args, **batch.kwargs)


def call(model: nn.Module, batch: Batch, label: str = "the batch") -> Any:
    """Run a copy of the batch on the model's device, and explain any failure."""
    device = device_of(model)
    # A copy, because a model may change its input in place and batches are replayed.
    copy = map_leaves(lambda tensor: tensor.to(device, copy=True), batch)
    try:
        return forward(model, copy)
    except PtqError:
        raise
    except Exception as error:
        shapes = [f"{name} {list(t.shape)}" for name, t in named_inputs(model, batch).items()]
        message = f"the model failed on {label} ({', '.join(shapes)}): {cause(error)}"
        if len(batch.args) > 1:
            message += (
                ". Every item of this tuple or list was passed to the model. If some are labels, "
                "drop the labels, or give pairs of a dict and its labels: ({name: input}, labels)"
            )
        raise PtqError(message) from error
