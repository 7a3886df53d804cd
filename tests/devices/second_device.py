"""A second torch device, in host memory, that is as strict as a GPU about mixing devices.

    device = second_device.install()  # once for each process
    model.to(device)                  # or `--device gpu`

Its tensors are plain `torch.Tensor`s on torch's spare backend (PrivateUse1), so `is_cpu` is false,
`.numpy()` raises, and `.data =`, views, autograd and function modes behave as they do on a GPU.
Each operator checks its arguments' devices, and then runs the CPU kernel on the same memory.
No compiler is needed. Registration cannot be undone, so use a process of its own.

`install(strict=False)` notes each mix-up in `MIXED` and goes on, so that one run lists them all.
`SYNCS` counts what would make a GPU's host wait, by line of ptq.
"""

import sys
from collections import Counter
from functools import partial

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "gpu"
MIXED, SYNCS = Counter(), Counter()
# By operator name, what to run on the host tensors in its place. A GPU's histc takes integers.
OVERRIDES = {
    "histc": lambda op, args, kwargs: op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
}

_aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU
_SET = _aten.set_.source_Storage_storage_offset
_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_COPIES = {"copy_", "_to_copy", "copy", "is_same_size", "resize_as_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_TAKES_HOST_SCALARS = {
    "fill_",
    "fill",
    "masked_fill_",
    "masked_fill",
    "index_fill_",
    "floor_divide",
}
_WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "_unique2",
    "masked_select",
    "bincount",
    "allclose",
}
_STORAGE_TO, _GENERATORS, _state = torch.UntypedStorage.to, {}, {}


def _place() -> str:
    frame = sys._getframe(2)
    while frame:
        path = frame.f_code.co_filename
        if "/ptq/" in path and frame.f_code.co_name != "__torch_function__":
            return f"{path.rpartition('/ptq/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


def _mixed(problem: str) -> None:
    MIXED[f"{_place()} {problem}"] += 1
    if _state["strict"]:
        raise RuntimeError(f"Expected all tensors to be on the same device: {problem}")


def _on_host(t: Tensor) -> Tensor:
    storage = getattr(t.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    return torch.empty(0, dtype=t.dtype, device="cpu").set_(
        storage, t.storage_offset(), t.shape, t.stride()
    )


def _on_device(host: Tensor, into: Tensor | None = None) -> Tensor:
    memory = host.untyped_storage()
    t = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), t.device, memory.nbytes()
    )
    storage.host = memory  # keeps the memory alive for as long as any view is
    return _SET._op_dk(_CPU, t, storage, host.storage_offset(), host.shape, host.stride())


def _mapped(function, value):
    return (
        type(value)(_mapped(function, v) for v in value)
        if type(value) in (list, tuple)
        else function(value)
    )


def _run(op, name, *args, **kwargs):
    pairs, strays = [], []

    def lowered(value):
        if isinstance(value, Tensor) and value.device.type == NAME:
            pairs.append((value, _on_host(value)))
            return pairs[-1][1]
        if isinstance(value, Tensor) and not value.is_meta:
            strays.append(value)
        if isinstance(value, torch.Generator) and value._cdata not in _GENERATORS:
            _mixed(f"{name} got a CPU generator")
        return (
            torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value
        )

    def raised(value):
        if not isinstance(value, Tensor) or any(value is stray for stray in strays):
            return value
        for own, host in pairs:
            if value is host:  # written in place, and perhaps resized
                same = (own.shape, own.stride(), own.data_ptr()) == (
                    host.shape,
                    host.stride(),
                    host.data_ptr(),
                )
                return own if same else _on_device(host, own)
        return _on_device(value) if stays else value

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        stays = (kwargs.get("device") or _state["device"]).type == NAME
        low, named = _mapped(lowered, args), {k: _mapped(lowered, v) for k, v in kwargs.items()}
        if strays and pairs and name not in _COPIES:
            _check(op, name, args, strays)
        masks = name in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        crosses = name in ("copy_", "_to_copy") and (strays or not stays)
        if name in _WAITS or masks or crosses:
            SYNCS[f"{_place()} {name}"] += 1
        result = OVERRIDES[name](op, low, named) if name in OVERRIDES else op(*low, **named)
        return _mapped(raised, result)


def _check(op, name, args, strays) -> None:
    """A GPU takes a host tensor only as an index, or as a 0-d operand that it reads."""
    written = op._schema.is_mutable and any(args[0] is stray for stray in strays)
    if name in _INDEXING and not args[0].is_cpu:
        strays = [s for s in strays if s.dim() and not any(s is index for index in args[1])]
    elif not written and (
        torch.Tag.pointwise in op.tags
        or name in _TAKES_HOST_SCALARS
        or name.startswith("_foreach")
        or (name.endswith("_") and _is_pointwise(name[:-1]))
    ):
        strays = [stray for stray in strays if stray.dim()]
    if strays:
        _mixed(f"{name} got a CPU tensor of shape {list(strays[0].shape)}")


def _is_pointwise(name: str) -> bool:
    packet = getattr(_aten, name, None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads()
    )


class _Generator(torch.Generator):
    """torch has no generator for a backend written in Python, so a CPU one is noted as ours."""

    def __new__(cls, device="cpu"):
        made = super().__new__(cls, "cpu")
        if torch.device(device).type == NAME:
            _GENERATORS[made._cdata] = made
        return made


def _storage_to(storage, *, device, non_blocking=False):
    """What `torch.load` needs: torch would ask for an allocator, which this device lacks."""
    if torch.device(device).type != NAME:
        return _STORAGE_TO(storage, device=device, non_blocking=non_blocking)
    return torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).to(device).untyped_storage()


def _keeping_parameters(apply):
    """Moved to CUDA, a Parameter stays the same object. Here, torch would make a new one."""

    def moved(module, fn, recurse=True):
        before = dict(module._parameters)
        apply(module, fn, recurse)
        for name, old in before.items():
            if (new := module._parameters[name]) is not old:
                torch._C._swap_tensor_impl(old, new)
                module._parameters[name] = old
        return module

    return moved


def install(strict: bool = True) -> torch.device:
    if not _state:
        _setup_privateuseone_for_python_backend(NAME)
        torch.autograd.set_multithreading_enabled(False)
        module = getattr(torch, NAME)
        module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
        module.get_rng_state = lambda device=None: torch.get_rng_state()
        module.set_rng_state = lambda state, device=None: None
        torch.Generator, torch.UntypedStorage.to = _Generator, _storage_to
        clone = torch.UntypedStorage.clone
        torch.UntypedStorage.clone = lambda s: (
            s.cpu().to(device=s.device) if s.device.type == NAME else clone(s)
        )
        torch.nn.Module._apply = _keeping_parameters(torch.nn.Module._apply)
        torch.accelerator.synchronize = module.synchronize = lambda device=None: None
        torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
        _state.update(
            device=torch.device(NAME, 0), library=(library := torch.library.Library("aten", "IMPL"))
        )
        has = torch._C._dispatch_has_kernel_for_dispatch_key
        for full in torch._C._dispatch_get_all_op_names():
            if not full.startswith("aten::") or not any(has(full, key) for key in _KEYS):
                continue
            name, _, overload = full.removeprefix("aten::").partition(".")
            op = getattr(getattr(_aten, name), overload or "default")
            if (
                op.is_view
                or (torch.Tag.inplace_view in op.tags and "resize" not in name)
                or name == "_unsafe_view"
            ):
                # These read no values.
                kernel = partial(op._op_dk, _CPU) if has(full, "CPU") else None
            else:
                kernel = partial(_run, op, name)
            if kernel and not has(full, "PrivateUse1"):
                library.impl(op, kernel, "PrivateUse1")
    _state["strict"] = strict
    return _state["device"]
