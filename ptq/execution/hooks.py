"""Watching, changing or stopping a model as it runs. Each hook lasts for one `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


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
