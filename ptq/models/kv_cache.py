"""An 8-bit cache of keys and values, simulated as vLLM runs it.

Attention gets its keys and values back rounded, and rounds its queries too, so that it can multiply
them in 8 bits. Each of the three has one static scale in each attention module.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, named_inputs
from ptq.execution.patching import patched
from ptq.layers.base import FixedDtypeBuffers
from ptq.layers.records import QuantizedCache, amend_record, record_of, scheme_of
from ptq.models.attention import Watch, attentions, is_latent, shows_queries
from ptq.numerics.activation_ranges import ActivationRanges
from ptq.numerics.quantizer import Quantizer
from ptq.recipe.settings import CacheSpec

CHILD = "ptq_cache"
"""The name of the `CacheQuantizer` inside its attention module."""


class Scales(NamedTuple):
    """Those of one attention module."""

    k_scale: Tensor
    v_scale: Tensor
    q_scale: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self._asdict().items() if isinstance(value, Tensor)}


class CacheQuantizer(FixedDtypeBuffers):
    """Holds the scales of one attention module, and rounds by them."""

    k_scale: Tensor
    v_scale: Tensor
    q_scale: Tensor

    def __init__(self, spec: CacheSpec, scales: Scales) -> None:
        super().__init__()
        self.scheme = scheme_of(spec)
        for key, scale in scales.tensors().items():
            self.register_buffer(key, scale)

    def forward(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.rounded("k", keys), self.rounded("v", values)

    def rounded_queries(self, queries: Tensor, *_: Tensor) -> Tensor:
        return self.rounded("q", queries)

    def quantizer(self, operand: str) -> Quantizer:
        return Quantizer(self.scheme, self.get_buffer(f"{operand}_scale"))

    def rounded(self, operand: str, x: Tensor) -> Tensor:
        rounded = self.quantizer(operand).fake_quantize(x.detach()).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


def quantize_caches(model: nn.Module, spec: CacheSpec, scales: Mapping[str, Scales]) -> ExitStack:
    """Give each named attention module its scales. Closing the result undoes that."""
    for name, attention in [(name, model.get_submodule(name)) for name in scales]:
        quantizer = CacheQuantizer(spec, scales[name]).train(attention.training)
        attention.add_module(CHILD, quantizer)
        on_attend = None if scales[name].q_scale is None else quantizer.rounded_queries
        Watch(quantizer, on_attend, always=True).attach(attention)
    queries = tuple(name for name, own in scales.items() if own.q_scale is not None)
    cache = QuantizedCache(spec=spec, attentions=tuple(scales), with_queries=queries)
    amend_record(model, kv_cache=cache)
    undo = ExitStack()
    undo.callback(remove_caches, model)
    return undo


def unset_scales(cache: QuantizedCache) -> dict[str, Scales]:
    """Scales of 1 where the record has any, for a checkpoint's tensors to fill."""
    return {
        name: Scales(*(torch.ones(()) for _ in ("kvq" if name in cache.with_queries else "kv")))
        for name in cache.attentions
    }


@contextmanager
def other_scales(model: nn.Module, spec: CacheSpec, scales: Mapping[str, Scales]) -> Iterator[None]:
    """While this is open, the model has these scales in place of any of its own."""
    cache, own = record_of(model).kv_cache, cache_scales(model)
    remove_caches(model)
    try:
        with quantize_caches(model, spec, scales):
            yield
    finally:
        if cache:
            quantize_caches(model, cache.spec, own)


def remove_caches(model: nn.Module) -> None:
    """Make the model's cache float again."""
    for attention in map(model.get_submodule, cache_quantizers(model)):
        quantizer: Any = attention._modules.pop(CHILD)
        Watch.detach(attention, quantizer)
    amend_record(model, kv_cache=None)


def cache_quantizers(model: nn.Module) -> dict[str, CacheQuantizer]:
    """Each `CacheQuantizer`, by the name of its attention module."""
    found = model.named_modules()
    return {n.rpartition(".")[0]: m for n, m in found if isinstance(m, CacheQuantizer)}


def roundings_replaced(
    model: nn.Module, rounded: Callable[[str, Quantizer, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """While this is open, `rounded` stands in for `CacheQuantizer.rounded`.

    It first gets the rounding's name in checks and graphs, such as `layers.0.self_attn.k`.
    """

    def bound(owner: str, module: CacheQuantizer, operand: str, x: Tensor) -> Tensor:
        return rounded(f"{owner}.{operand}", module.quantizer(operand), x)

    found = cache_quantizers(model).items()
    return patched("rounded", [(module, partial(bound, name, module)) for name, module in found])


def cache_unrounded(model: nn.Module) -> AbstractContextManager[None]:
    return roundings_replaced(model, lambda _, __, x: x)


def cache_scales(model: nn.Module) -> dict[str, Scales]:
    """The scales of each attention module that has any."""
    return {
        name: Scales(m.k_scale, m.v_scale, getattr(m, "q_scale", None))
        for name, m in cache_quantizers(model).items()
    }


def require_attentions(model: nn.Module) -> None:
    if not attentions(model):
        raise PtqError(f"cannot scale the KV cache: {type(model).__name__} has none")


def calibrated_scales(
    model: nn.Module,
    spec: CacheSpec,
    batches: Iterable[Batch],
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> dict[str, Scales]:
    """The scales of each module that uses a cache. `gather` collects from every process.

    What is cached is measured, because that comes after the rotary embedding. Padding is left out.
    """
    require_attentions(model)
    modules = (seen := _Observer(model)).modules
    with ExitStack() as hooks:
        for name, module in modules.items():
            on_update, on_attend = partial(seen.on_update, name), partial(seen.on_attend, name)
            Watch(on_update, on_attend if shows_queries(module) else None, False).attach(module)
            hooks.callback(Watch.detach, module, on_update)
        for batch in batches:
            seen.begin(named_inputs(model, batch))
            call(model, Batch(batch.args, {**batch.kwargs, "use_cache": True}))
    seen.ranges.merge(gather)
    writers = {name: writer for each in gather(seen.writers) for name, writer in each.items()}
    if not writers:
        raise PtqError("cannot scale the KV cache: the model cached no keys and values")

    def scale(name: str, sides: str) -> Tensor:
        amax = torch.stack([seen.ranges.ends[name, side].abs().max() for side in sides]).max()
        if not amax.isfinite():
            raise PtqError(f"cannot scale the KV cache: {name} caches NaN or infinity")
        return scheme_of(spec).scale_for(amax)

    found = {}
    for name in filter(writers.__contains__, modules):
        # A server reads a shared cache by the reader's own scales, and keeps a latent cache whole
        # under k_scale.
        sides = ("kv", "kv") if is_latent(modules[name]) else ("k", "v")
        keys, values = (scale(writers[name], each) for each in sides)
        queries = scale(name, "q") if (name, "q") in seen.ranges.ends else None
        found[name] = Scales(keys, values, queries)
    return found


class _Observer:
    """Collects the ranges of each module's q, k and v, and finds whose cache each one reads."""

    def __init__(self, model: Any) -> None:
        self.modules, self.ranges = attentions(model), ActivationRanges()
        self.has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.writers: dict[str, str] = {}
        """For each module that uses a cache, the module that writes it: itself, unless shared."""

    def begin(self, inputs: Mapping[str, Any]) -> None:
        self.mask: Any = inputs.get("attention_mask")
        self.first_keys: dict[str, Tensor] = {}  # of one head, to recognize a shared cache by
        # Where a decoder's length is the encoder's, a tensor's shape does not tell whose it is. So
        # a position counts as padding only if it is that on both sides.
        decoded = inputs.get("decoder_input_ids", inputs.get("labels"))
        if not self.has_encoder or self.mask is None:
            return
        if decoded is None or decoded.shape == self.mask.shape:
            other = inputs.get("decoder_attention_mask")
            self.mask = None if other is None else self.mask.bool() | other.bool()

    def on_update(self, name: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.writers[name], self.first_keys[name] = name, keys[:, :1].clone()
        self._observe(name, k=keys, v=values)
        return keys, values

    def on_attend(self, name: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        module, head = self.modules[name], keys[:, :1]
        for writer, written in self.first_keys.items():
            if name not in self.writers and torch.equal(written.to(head), head):
                self.writers[name] = writer
        self._observe(name, q=queries)
        if is_latent(module):  # a server may cache these in place of the latent
            self._observe(name, k=keys, v=values)
            self._observe(name, q=_absorbed(module, queries))
        return queries

    def _observe(self, name: str, **sides: Tensor) -> None:
        for side, x in sides.items():
            padded = self.mask is not None and self.mask.shape == (len(x), x.shape[-2])
            real = x.movedim(-2, 1)[self.mask.to(x.device) != 0] if padded else x
            self.ranges.update((name, side), real.reshape(-1, 1))


def _absorbed(attention: Any, queries: Tensor) -> Tensor:
    """The queries times the keys' half of `kv_b_proj`: what a server multiplies the latent by."""
    rank, width, heads = attention.kv_lora_rank, attention.qk_nope_head_dim, queries.shape[1]
    weight = attention.kv_b_proj(torch.eye(rank).to(queries)).view(rank, heads, -1)
    return torch.einsum("bhtd,rhd->bhtr", queries[..., :width], weight[..., :width])
