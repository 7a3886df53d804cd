"""Weights that stay on disk, and are in memory only while they are needed.

A tensor that is paged out keeps its identity, shape, dtype and device, but its data is a single NaN
(0 for integers), expanded to that shape. Inside `on_demand`, any torch operator pages in what it
reads. Other code that reads a float weight without paging it in gets NaN, not a plausible result.
"""

import ctypes
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ptq.errors import PtqError, explained

_CHUNK_BYTES = 2**26
_SOURCES: dict[int, "Rows"] = {}  # what reads each paged tensor, by the tensor's id
_PRESENT: set[int] = set()  # the ids of the paged tensors that are in memory now
# Tensor methods that do not read the values, and the few attributes that do.
_BLIND_METHODS = re.compile(
    r"__(set|len|hash)__|size|dim|ndimension|numel|nelement|stride|element_size|data_ptr|get_device"
    r"|requires_grad_|is_\w+|new_\w+|(empty|zeros|ones|full)_like"
)
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real")
_SEQUENCES = (list, tuple)

Rows = Callable[[Any], Tensor]
"""Reads a stored tensor at an index, a slice or a tensor of indices along its first axis."""


@dataclass(frozen=True)
class Stored:
    """One tensor in a safetensors file. Calling it reads rows, so it serves as a `Rows`."""

    file: Path
    key: str

    def __call__(self, rows: Any = ...) -> Tensor:
        """Read rows from the memory-mapped file. Their pages are freed along with the result."""
        with explained(f"cannot read {self.file}"), safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)[rows]


def placeholder(like: Tensor, device: torch.device | None = None) -> Tensor:
    """A tensor with the shape and dtype of `like` that stores one element: NaN, or 0."""
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, device=device or like.device).to(like.dtype).expand(like.shape)


def page_out(tensor: Tensor, source: Rows) -> None:
    """Drop the tensor's data. `source` will read the values whenever they are needed."""
    tensor.data = placeholder(tensor)
    _set_source(tensor, source)


def _set_source(tensor: Tensor, source: Rows) -> None:
    _SOURCES[id(tensor)] = source
    weakref.finalize(tensor, _SOURCES.pop, id(tensor), None)


def source_of(tensor: Tensor) -> Rows | None:
    return _SOURCES.get(id(tensor))


def is_paged(model: nn.Module) -> bool:
    return bool(_SOURCES) and any(id(t) in _SOURCES for t in own_tensors(model.modules()))


def own_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that these modules hold directly, not through their children."""
    held = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
    return [tensor for tensor in held if tensor is not None]


def _is_out(tensor: object) -> bool:
    return id(tensor) in _SOURCES and id(tensor) not in _PRESENT


def _chunks(tensor: Tensor) -> list[slice]:
    step = max(1, len(tensor) * _CHUNK_BYTES // max(1, tensor.nbytes))
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def _read_whole(tensor: Tensor) -> Tensor:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    for rows in _chunks(tensor):
        chunk = _SOURCES[id(tensor)](rows)
        # Keep the layout of a weight that is stored transposed: a matmul's rounding depends on it.
        if rows.start == 0 and chunk.dim() == 2 and chunk.stride(0) < chunk.stride(1):
            values = values.view(tensor.shape[::-1]).T
        values[rows] = chunk
    return values


@contextmanager
def resident(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep the tensors in memory while this is open. Those that it pages in go out again after."""
    loaded = []
    try:
        for tensor in filter(_is_out, tensors):
            values = _read_whole(tensor)
            loaded.append((tensor, tensor.data))
            tensor.data = values
            _PRESENT.add(id(tensor))
            del values
        yield
    finally:
        for tensor, stand_in in loaded:
            tensor.data = stand_in
            _PRESENT.discard(id(tensor))


def paged_in(tensor: Tensor) -> Tensor:
    """The tensor's values, which stay in memory for as long as the result does."""
    with resident([tensor]):
        return tensor.detach()


class _ByRows(TorchFunctionMode):
    """Runs `F.embedding` and `F.linear` on a paged-out weight, reading some rows at a time.

    An embedding or an output head can be larger than a whole block, so it is not read whole.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.embedding, F.linear) or not _is_out(args[1]):
            return func(*args, **(kwargs or {}))
        x, weight, read = args[0], args[1], _SOURCES[id(args[1])]
        kind = weight.device, weight.dtype
        if func is F.embedding:
            ids, places = x.unique(return_inverse=True)
            return torch.cat([read(some.cpu()) for some in ids.split(256)]).to(*kind)[places]
        y = torch.cat([F.linear(x, read(rows).to(*kind)) for rows in _chunks(weight)], dim=-1)
        return y if len(args) < 3 or args[2] is None else y + args[2]


class _PagingOperands(TorchFunctionMode):
    """Pages a weight in for one operator, when a model reads it without calling its module.

    State-space layers do that with their convolution, and some models with their embedding.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (out := _paged_out_among([*args, *kwargs.values()])):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if name == "detach" or attribute == "data":
            alias = func(*args, **kwargs)
            _set_source(alias, _SOURCES[id(out[0])])
            return alias
        if _BLIND_METHODS.fullmatch(name) or attribute not in (None, *_VIEW_ATTRIBUTES):
            return func(*args, **kwargs)
        if args and args[0] is out[0]:
            if name == "__getitem__" and type(args[1]) is int:  # one expert of a stack
                return _SOURCES[id(out[0])](args[1]).to(out[0].device, out[0].dtype, copy=True)
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                raise PtqError("cannot stream this model: it changes its own weights as it runs")
        with resident(out):
            return func(*args, **kwargs)


def _paged_out_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if _is_out(value):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += _paged_out_among(value)
    return found


@contextmanager
def on_demand(model: nn.Module) -> Iterator[None]:
    """While this is open, page weights in for each call of their module, and for any other use."""
    if not is_paged(model):
        yield
        return
    calls: list[tuple[nn.Module, ExitStack]] = []

    def before(module: Any, args: Any) -> None:
        if out := list(filter(_is_out, own_tensors([module]))):
            large = type(module) is nn.Linear and module.weight.nbytes > 4 * _CHUNK_BYTES
            calls.append((module, ExitStack()))
            by_rows = large or isinstance(module, nn.Embedding)
            calls[-1][1].enter_context(_ByRows() if by_rows else resident(out))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if calls and calls[-1][0] is module:
            calls.pop()[1].close()

    # The hooks are global, because a layer with a hook of its own is refused for quantization.
    with (
        register_module_forward_pre_hook(before),
        register_module_forward_hook(after, always_call=True),
        _PagingOperands(),
    ):
        try:
            yield
        finally:
            while calls:
                calls.pop()[1].close()


def release_memory() -> None:
    """Return freed heap memory to the operating system.

    glibc holds on to freed memory between live allocations, so without this the process would grow
    with the model's depth.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
