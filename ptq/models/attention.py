"""Finding a model's attention modules, and seeing what they cache and what they attend with.

An attention module is known by what it does, not by its name: it is the innermost module that takes
the cache as an argument. Most then call the cache's `update` with their keys and values, and the
attention function that their config names.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")

OnUpdate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes the keys and values that are about to be cached, and returns those to cache."""
OnAttend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the queries, keys and values of the attention function, and returns the queries to use."""


def attentions(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that take a cache, and hold no other that does."""
    return {
        name: module
        for name, module in model.named_modules()
        if [m for m in module.modules() if _cache_argument(type(m).forward)] == [module]
    }


def is_latent(attention: nn.Module) -> bool:
    """Whether it derives its keys and values from one short latent, which servers cache instead."""
    return hasattr(attention, "kv_lora_rank") and hasattr(attention, "kv_b_proj")


def shows_queries(attention: nn.Module) -> bool:
    """Whether `Watch` can see its queries. A few old architectures attend by code of their own."""
    names = inspect.unwrap(type(attention).forward).__code__.co_names
    return "eager_attention_forward" in names and hasattr(attention, "config")


class Watch:
    """The hooks that show one attention module's calls to `on_update` and `on_attend`.

    With `always`, a call that has no cache gets one to throw away, so that `on_update` is called.
    """

    def __init__(self, on_update: OnUpdate, on_attend: OnAttend | None, always: bool) -> None:
        self.on_update, self.on_attend, self.always = on_update, on_attend, always

    def attach(self, attention: nn.Module) -> None:
        attention.register_forward_pre_hook(self._before, with_kwargs=True)
        attention.register_forward_hook(self._after, always_call=True)

    @staticmethod
    def detach(attention: nn.Module, on_update: OnUpdate) -> None:
        """Remove the watch that has this `on_update`. That works on a copy of the model too."""
        for hooks in (attention._forward_pre_hooks, attention._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(getattr(hook, "__self__", None), "on_update", None) == on_update:
                    del hooks[key]
                    attention._forward_pre_hooks_with_kwargs.pop(key, None)
                    attention._forward_hooks_always_called.pop(key, None)

    def _before(self, module: Any, args: Any, kwargs: Any) -> Any:
        from transformers import DynamicCache

        if self.on_attend:
            module.config = _Redirected(module.config, self.on_attend)
        name, position = _cache_argument(type(module).forward)  # type: ignore[misc]
        given = args[position] if position < len(args) else kwargs.get(name)
        if given is None and not self.always:
            return None
        view = _view(DynamicCache() if given is None else given, self.on_update)
        if position < len(args):
            return (*args[:position], view, *args[position + 1 :]), kwargs
        return args, kwargs | {name: view}

    def _after(self, module: Any, *_: Any) -> None:
        if isinstance(getattr(module, "config", None), _Redirected):
            module.config = module.config.real


class _Redirected:
    """For the length of one call, a module's config, with `_attend` as its attention function."""

    def __init__(self, real: Any, on_attend: OnAttend) -> None:
        from transformers import AttentionInterface

        self.real, self.on_attend = real, on_attend
        # Modules look for words such as "flash" in the name, so it keeps the real one.
        self._attn_implementation = f"ptq_{real._attn_implementation}"
        AttentionInterface.register(self._attn_implementation, _attend)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Any:
    on_attend, module.config = module.config.on_attend, module.config.real
    # Some modules apply the softmax's scale to their queries first. A server does that afterwards.
    applied = getattr(module, "scaling", 1.0) if kw.get("scaling") == 1.0 else 1.0
    if applied == 1.0:
        query = on_attend(query, key, value)
    else:
        query = (on_attend(query.float() / applied, key, value) * applied).to(query.dtype)
    own = inspect.unwrap(type(module).forward).__globals__
    name, eager = module.config._attn_implementation, own["eager_attention_forward"]
    function = own["ALL_ATTENTION_FUNCTIONS"].get_interface(name, eager)
    return function(module, query, key, value, *args, **kw)


@cache
def _cache_argument(forward: Any) -> tuple[str, int] | None:
    """The name and position of the cache among the arguments of a class's forward."""
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _ARGUMENTS if name in names), None)


def _view(real: Any, on_update: OnUpdate) -> Any:
    """A copy of the cache that shares its contents."""
    view = copy.copy(real)
    view.update = lambda k, v, *args, **kwargs: real.update(*on_update(k, v), *args, **kwargs)
    for part in ("self_attention_cache", "cross_attention_cache"):  # an encoder-decoder's halves
        if hasattr(real, part):
            setattr(view, part, _view(getattr(real, part), on_update))
    return view
