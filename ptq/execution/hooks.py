"""Watching, changing or stopping a model as it runs. Each hook lasts for one `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


class Stop(BaseException):
    """Raised by a hook to end a call early. The model's `except Exception` cannot catch it."""


@contextmanager
def inputs_hooked(
    modules: Iterable[nn.Module], hook: Callable[[Any, Tensor], Any]
) -> Iterator[None]:
    """Call `hook(module, x)` before each module runs, where `x` is the module's first input.

    If the hook returns a tensor, that tensor becomes the module's only argument.
    """

    def on_call(module: nn.Module, args: Any, kwargs: Any) -> Any:
        x = hook(module, args[0] if args else next(iter(kwargs.values()), None))  # type: ignore[arg-type]
        return None if x is None else ((x,), {})

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(on_call, with_kwargs=True))
        yield


@contextmanager
def outputs_hooked(modules: Iterable[nn.Module], hook: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Call `hook(module, output)` after each module runs. A returned value replaces the output."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda m, _, y: hook(m, y)))
        yield


def sums_hooked(
    modules: Iterable[nn.Module], hook: Callable[[Any, Tensor], None]
) -> AbstractContextManager[None]:
    """Call `hook(module, total)` when a module's output is added to a tensor of its own shape.

    That is how a layer writes to a residual stream. Only the first such sum of each output counts.
    """

    def watched(module: nn.Module, output: Tensor) -> Tensor:
        summand = output.as_subclass(_Summand)
        summand.value, summand.report = output.clone(), partial(hook, module)
        summand.version = None if output.is_inference() else output._version
        return summand

    return outputs_hooked(modules, watched)


class _Summand(Tensor):
    """A tensor that reports being added. What is computed from it is a plain tensor."""

    value: Tensor | None = None
    """A copy, to notice a change in place. None once the sum has been reported."""
    version: int | None
    """Its count of changes in place, if it has one. That spares a GPU's host the comparison."""
    report: Callable[[Tensor], None]

    def is_intact(self) -> bool:
        is_unwritten = self.version is not None and self.version == self._version
        return self.value is not None and (is_unwritten or torch.equal(self, self.value))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            is_sum = func in _ADDITIONS and len(args) == 2 and not kwargs
            is_sum = is_sum and len({getattr(each, "shape", None) for each in args}) == 1
            intact = [t for t in args if is_sum and isinstance(t, cls) and t.is_intact()]
            result = func(*args, **kwargs or {})
            for summand in intact:
                summand.value = None
                summand.report(result.detach())
            return result
