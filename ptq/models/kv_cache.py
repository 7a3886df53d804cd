"""An 8-bit cache of keys and values, simulated: attention gets them back rounded.

An attention module is known by what it does, not by its name: it is the innermost module that takes
the cache as an argument, and it calls the cache's `update` with its keys and values.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, named_inputs
from ptq.layers.base import FixedDtypeBuffers
from ptq.layers.records import QuantizedCache, amend_record, record_of, scheme_of
from ptq.numerics.activation_ranges import ActivationRanges
from ptq.numerics.quantizer import Quantizer
from ptq.recipe.settings import CacheSpec

CHILD = "ptq_cache"
"""The name of the `CacheQuantizer` inside its attention module."""
_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")

Pair = tuple[Tensor, Tensor]
"""Something for the keys, and something for the values."""


class CacheQuantizer(FixedDtypeBuffers):
    """The scales of one attention module's cache."""

    k_scale: Tensor
    v_scale: Tensor

    def __init__(self, spec: CacheSpec, scales: Pair) -> None:
        super().__init__()
        self.scheme = scheme_of(spec)
        self.register_buffer("k_scale", scales[0])
        self.register_buffer("v_scale", scales[1])

    def forward(self, keys: Tensor, values: Tensor) -> Pair:
        return self._rounded(keys, self.k_scale), self._rounded(values, self.v_scale)

    def intercept(self, attention: nn.Module, args: Any, kwargs: Any) -> Any:
        """The forward pre-hook of the attention module."""
        return _with_cache_watched(self, True, attention, args, kwargs)

    def _rounded(self, x: Tensor, scale: Tensor) -> Tensor:
        rounded = Quantizer(self.scheme, scale).fake_quantize(x.detach()).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


def quantize_caches(model: nn.Module, spec: CacheSpec, scales: Mapping[str, Pair]) -> ExitStack:
    """Make each named attention module round what it caches. Closing the result undoes that."""
    for name, attention in [(name, model.get_submodule(name)) for name in scales]:
        quantizer = CacheQuantizer(spec, scales[name]).train(attention.training)
        attention.add_module(CHILD, quantizer)
        attention.register_forward_pre_hook(quantizer.intercept, with_kwargs=True)
    amend_record(model, kv_cache=QuantizedCache(spec=spec, attentions=tuple(scales)))
    undo = ExitStack()
    undo.callback(_remove, model, scales)
    return undo


@contextmanager
def without_quantized_caches(model: nn.Module) -> Iterator[None]:
    """While this is open, the model's cache is in float."""
    cache, scales = record_of(model).kv_cache, cache_scales(model)
    _remove(model, scales)
    try:
        yield
    finally:
        if cache:
            quantize_caches(model, cache.spec, scales)


def _remove(model: nn.Module, names: Iterable[str]) -> None:
    for attention in map(model.get_submodule, names):
        quantizer = attention._modules.pop(CHILD)
        for key, hook in list(attention._forward_pre_hooks.items()):
            if getattr(hook, "__self__", None) is quantizer:
                del attention._forward_pre_hooks[key], attention._forward_pre_hooks_with_kwargs[key]
    amend_record(model, kv_cache=None)


def cache_scales(model: nn.Module) -> dict[str, Pair]:
    """The scales of each attention module that has a quantized cache."""
    found = ((n, m) for n, m in model.named_modules() if isinstance(m, CacheQuantizer))
    return {name.rpartition(".")[0]: (module.k_scale, module.v_scale) for name, module in found}


def attentions(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that take a cache, and hold no other that does."""
    return {
        name: module
        for name, module in model.named_modules()
        if [m for m in module.modules() if _cache_argument(type(m).forward)] == [module]
    }


def require_attentions(model: nn.Module) -> None:
    if not attentions(model):
        raise PtqError(f"cannot scale the KV cache: {type(model).__name__} has none")


def calibrated_scales(
    model: nn.Module,
    spec: CacheSpec,
    batches: Iterable[Batch],
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> dict[str, Pair]:
    """Each attention module's scales. `gather` returns its argument from every process.

    What is cached is measured, because that comes after the rotary embedding. Padding is left out.
    """
    require_attentions(model)
    ranges = ActivationRanges()

    def observe(name: str, keys: Tensor, values: Tensor) -> Pair:
        padded = mask is not None and mask.shape == (len(keys), keys.shape[-2])
        for side, x in enumerate((keys, values)):
            real = x.movedim(-2, 1)[mask.to(x.device) != 0] if padded else x
            ranges.update((name, side), real.reshape(-1, 1))
        return keys, values

    def scale(name: str, side: int) -> Tensor:
        if not (amax := ranges.ends[name, side].abs().max()).isfinite():
            raise PtqError(f"cannot scale the KV cache: {name} caches NaN or infinity")
        return scheme_of(spec).scale_for(amax)

    with ExitStack() as hooks:
        for name, module in attentions(model).items():
            hook = partial(_with_cache_watched, partial(observe, name), False)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            mask: Any = named_inputs(model, batch).get("attention_mask")
            call(model, Batch(batch.args, {**batch.kwargs, "use_cache": True}))
    ranges.merge(gather)
    if not ranges.ends:
        raise PtqError("cannot scale the KV cache: the model cached no keys and values")
    return {name: (scale(name, 0), scale(name, 1)) for name, _ in ranges.ends}


@cache
def _cache_argument(forward: Any) -> tuple[str, int] | None:
    """The name and position of the cache among the arguments of a class's forward."""
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _ARGUMENTS if name in names), None)


def _with_cache_watched(
    watch: Callable[[Tensor, Tensor], Pair], always: bool, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    """A call's arguments, with a cache that stores what `watch` makes of the keys and values.

    With `always`, a call that has no cache gets one to throw away, so that it rounds them too.
    """
    from transformers import DynamicCache

    name, position = _cache_argument(type(module).forward)  # type: ignore[misc]
    given = args[position] if position < len(args) else kwargs.get(name)
    if given is None and not always:
        return None
    view = _view(DynamicCache() if given is None else given, watch)
    if position < len(args):
        return (*args[:position], view, *args[position + 1 :]), kwargs
    return args, kwargs | {name: view}


def _view(real: Any, watch: Callable[[Tensor, Tensor], Pair]) -> Any:
    """A copy of the cache that shares its contents."""
    view = copy.copy(real)
    view.update = lambda k, v, *args, **kwargs: real.update(*watch(k, v), *args, **kwargs)
    for part in ("self_attention_cache", "cross_attention_cache"):  # an encoder-decoder's halves
        if hasattr(real, part):
            setattr(view, part, _view(getattr(real, part), watch))
    return view
