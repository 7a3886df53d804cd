"""Where a model's modules lie: spread over devices by `device_map`, or for a while on the CPU.

For a `device_map`, accelerate wraps each module's forward, to move its arguments to its device.
ptq replaces forwards, watches inputs and swaps modules, all of which would bypass those wrappers.
So it turns each into a `Placement`, an ordinary hook that does the same.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import named_tensors
from ptq.execution.paging import own_tensors


class Placement:
    """Moves a module's arguments to wherever its tensors are now, so `model.cpu()` still works."""

    def __init__(self, skip_keys: Any, returns_outputs: bool) -> None:
        """With `returns_outputs`, the outputs go to the device that the arguments came from."""
        self.skip_keys, self.returns_outputs = skip_keys, returns_outputs
        self._origin: torch.device | None = None

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.before, with_kwargs=True)
        if self.returns_outputs:
            module.register_forward_hook(self.after, prepend=True)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.returns_outputs:
            self._origin = next((t.device for t in named_tensors((args, kwargs)).values()), None)
        device = next((t.device for m in module.modules() for t in own_tensors([m])), None)
        return self._sent((args, kwargs), device)

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._sent(output, self._origin)

    def _sent(self, values: Any, device: torch.device | None) -> Any:
        from accelerate.utils import send_to_device

        if device is None or torch.compiler.is_exporting():  # a graph has just one device
            return values
        return send_to_device(values, device, skip_keys=self.skip_keys)


def is_spread(model: nn.Module) -> bool:
    return len({tensor.device for tensor in own_tensors(model.modules())}) > 1


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward hook that is not its `Placement`."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(isinstance(getattr(hook, "__self__", None), Placement) for hook in hooks)


def inherit_placement(new: nn.Module, old: nn.Module) -> None:
    if (placement := _placement_of(old)) and not _placement_of(new):
        Placement(placement.skip_keys, placement.returns_outputs).attach(new)


def _placement_of(module: nn.Module) -> Placement | None:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return next((owner for owner in owners if isinstance(owner, Placement)), None)


@contextmanager
def placed(model: nn.Module, keep: bool = True) -> Iterator[None]:
    """`take_over` on entry. That is undone if the `with` block raises, or without `keep`."""
    undo = _snapshot(model)
    try:
        if offloaded := take_over(model):
            warn(
                f"device_map offloaded {listing(offloaded, 3)} to the CPU, so they now run there. "
                "To do all the work on a GPU that is too small, use ptq calibrate --low-memory."
            )
        yield
    except BaseException:
        undo()
        raise
    if not keep:
        undo()


def take_over(model: nn.Module) -> list[str]:
    """Turn accelerate's wrappers into `Placement`s. Returns the names of the offloaded modules.

    An offloaded module has no values between its calls. It gets them back, on the CPU.
    """
    places = vars(model).get("hf_device_map") or {}
    if on_disk := [name for name, place in places.items() if place == "disk"]:
        raise PtqError(
            f"device_map keeps {listing(on_disk, 3)} on disk. To quantize a model that does not "
            "fit in memory, use ptq calibrate --low-memory, which streams its weights."
        )
    offloaded, loaded = [], dict[Any, Tensor]()
    for name, module in model.named_modules():
        own = vars(module)
        if hooks := _device_hooks(module):
            del own["_hf_hook"]
            own["forward"] = own.pop("_old_forward")
            # The wrappers of `to` and its like hold this very model, so a copy would move it.
            for key in [k for k, v in own.items() if hasattr(v, "_accelerate_added_attribute")]:
                del own[key]
            Placement(hooks[0].skip_keys, any(h.io_same_device for h in hooks)).attach(module)
            for hook in (hook for hook in hooks if hook.offload):
                _load_offloaded(module, hook, loaded)
                offloaded.append(name)
        # accelerate's own way of removing its wrapper leaves this behind too.
        if own.get("forward") == MethodType(type(module).forward, module):
            del own["forward"]
    return offloaded


def _device_hooks(module: nn.Module) -> list[Any]:
    """accelerate's hooks on the module, if they only place it and nothing else has wrapped them."""
    own = vars(module)
    wrapped = getattr(own.get("forward"), "__wrapped__", None)
    if "_hf_hook" not in own or wrapped is None or wrapped != own.get("_old_forward"):
        return []
    hooks = list(getattr(own["_hf_hook"], "hooks", [own["_hf_hook"]]))
    return hooks if all(type(hook).__name__ == "AlignDevicesHook" for hook in hooks) else []


def _load_offloaded(module: nn.Module, hook: Any, loaded: dict[Any, Tensor]) -> None:
    """`loaded` has the tensors so far by their memory, so that tied ones stay tied."""
    for prefix, part in module.named_modules() if hook.place_submodules else [("", module)]:
        for table, key, old in _held(part):
            values = hook.weights_map[f"{prefix}.{key}".lstrip(".")] if old.is_meta else old
            new = _like(old, values.to("cpu", old.dtype))
            table[key] = loaded.setdefault((new.data_ptr(), new.shape, new.stride()), new)


@contextmanager
def on_one_device(model: nn.Module) -> Iterator[None]:
    """While this is open, a model that is spread over devices is all on the CPU, as a graph is."""
    with placed(model, keep=False), on_cpu(model) if is_spread(model) else nullcontext():
        yield


@contextmanager
def on_cpu(model: nn.Module) -> Iterator[None]:
    """While this is open, the model holds copies of its tensors on the CPU."""
    undo, copies = _snapshot(model), dict[int, Tensor]()
    try:
        for table, key, old in (each for module in model.modules() for each in _held(module)):
            if not (old.is_cpu or old.is_meta):
                if id(old) not in copies:
                    copies[id(old)] = _like(old, old.detach().cpu())
                table[key] = copies[id(old)]
        yield
    finally:
        undo()


def _held(module: nn.Module) -> list[tuple[Any, str, Tensor]]:
    """The module's parameters, buffers and other tensors, each with its dict and its key there."""
    tables: Any = (module._parameters, module._buffers, vars(module))
    return [(d, key, t) for d in tables for key, t in d.items() if isinstance(t, Tensor)]


def _like(old: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that gives every module back the attributes, tensors and hooks that it has now."""
    names = ("__dict__", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks")
    tables = (getattr(module, name) for module in model.modules() for name in names)
    saved = [(table, table.copy()) for table in tables]

    def undo() -> None:
        for table, contents in saved:
            table.clear()
            table.update(contents)

    return undo
