"""A decoder's KV cache (its "past") as plain tensors, named as Optimum names them."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError, listing
from ptq.execution.batches import (
    Batch,
    call,
    device_of,
    float_dtype_of,
    named_inputs,
    named_tensors,
)
from ptq.execution.patching import patched
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.kv_cache import CacheQuantizer, cache_quantizers

PAST = "past_key_values"
LAST_TOKEN = "ptq.last_token"
"""In the metadata of a graph that scores only the last token."""
MASK_AXIS = ("attention_mask", 1)
"""The mask's token axis, which is as long as the past and the new tokens together."""
Past = dict[str, dict[str, Tensor]]
"""For each layer's index, its key and value: [batch, heads, tokens, size]."""


@contextmanager
def with_past(model: Any, enabled: bool = True, last_token: bool = False) -> Iterator[None]:
    """Make the model take `past_key_values` and return `present`, both as a `Past`.

    With `last_token`, its logits are those of the last position alone: [batch, 1, vocabulary].
    With a quantized KV cache, the past holds the codes, as float32 numbers.
    """
    if enabled and not is_causal_language_model(model):
        raise PtqError("only a causal language model from transformers has past keys and values")
    if enabled and (state := _other_state(model)):
        raise PtqError(
            f"a graph's past is a key and a value for each layer, and {type(model).__name__} "
            f"needs {state}. Export it as ONNX without a past, or for a server."
        )
    original = model.forward
    parameters = inspect.signature(original).parameters
    quantizers = _quantizers_by_layer(model) if enabled else {}

    def scale(index: str, side: str) -> Tensor:
        if index not in quantizers:
            raise PtqError(
                f"no attention module says that it writes layer {index} of the cache, so that has "
                "no scales. Calibrate with `kv_cache: none`, or export without a past."
            )
        return quantizers[index].k_scale if side == "key" else quantizers[index].v_scale

    def decoded(index: str, side: str, x: Tensor) -> Tensor:
        return (x.float() * scale(index, side)).to(float_dtype_of(model)) if quantizers else x

    def encoded(index: str, side: str, x: Any) -> Tensor:
        return x.float() / scale(index, side) if quantizers else x

    def forward(
        input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past_key_values: Past
    ) -> dict[str, Any]:
        from transformers import DynamicCache

        cache = DynamicCache()  # without a config, so that a sliding window drops nothing
        for index, pair in past_key_values.items():
            keys, values = (decoded(index, side, pair[side]) for side in ("key", "value"))
            cache.update(keys, values, int(index))
        inputs: dict[str, Any] = {
            "attention_mask": attention_mask,
            "cache" if "cache" in parameters else PAST: cache,
        }
        if "position_ids" in parameters:
            inputs["position_ids"] = position_ids
        if last_token and "logits_to_keep" in parameters:  # spares the head the other tokens
            inputs["logits_to_keep"] = 1
        logits = original(input_ids=input_ids, use_cache=True, **inputs).logits
        logits = logits[:, -1:] if last_token else logits
        layers = enumerate(cache.layers)
        present = {str(i): {"key": layer.keys, "value": layer.values} for i, layer in layers}  # type: ignore[union-attr]
        if not present or any(t is None for pair in present.values() for t in pair.values()):
            raise PtqError("the model keeps another state than a key and a value for each layer")
        for index, own in present.items():
            own.update({side: encoded(index, side, x) for side, x in own.items()})
        return {"logits": logits, "present": present}

    with patched("forward", [(model, forward)] if enabled else []):
        yield


def _quantizers_by_layer(model: Any) -> dict[str, CacheQuantizer]:
    """Each quantizer of the cache, by the index of the layer that its module writes."""
    found = {}
    for name, quantizer in cache_quantizers(model).items():
        own = vars(model.get_submodule(name))
        found[str(own.get("layer_idx", own.get("layer_id")))] = quantizer
    return found


def _other_state(model: Any) -> str:
    """What the model carries from step to step besides keys and values. Empty if nothing."""
    from transformers import cache_utils as caches

    if not model._supports_default_dynamic_cache():
        return "a cache of its own kind"
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer, caches.DummyLayer)
    kinds, _ = caches.get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
    others = {kind for kind in kinds if caches.DYNAMIC_LAYER_TYPE_MAPPING.get(kind) not in plain}
    return f"the state of its {listing(sorted(others))} layers" if others else ""


def past_axes(names: Collection[str]) -> list[tuple[str, int]]:
    """The (input, axis) pairs that count a decoder's earlier tokens. Empty if it takes no past.

    An encoder-decoder also caches keys and values of the encoder's output, which are left out.
    """
    return [(name, 2) for name in names if name.startswith(f"{PAST}.") and ".encoder." not in name]


def past_groups(names: Collection[str]) -> list[list[tuple[str, int]]]:
    """Group the (input, axis) pairs that must have the same size in a decoding step.

    The groups are, in order: the batch, the new tokens, the mask's length, and the past tokens.
    An encoder-decoder adds the length of the encoder's output, and that of its mask.
    """
    groups = [
        [(name, 0) for name in names],
        [(name, 1) for name in ("input_ids", "position_ids") if name in names],
        [MASK_AXIS],
        past_axes(names),
        [(name, 2) for name in names if ".encoder." in name]
        + [(name, 1) for name in names if name == "encoder_hidden_states"],
        [(name, 1) for name in names if name == "encoder_attention_mask"],
    ]
    return [group for group in groups if group]


def tokens_of(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The `input_ids` and attention mask of a batch. A batch with any other input is refused."""
    inputs = named_inputs(model, batch)
    if "input_ids" not in inputs or inputs.keys() - {"input_ids", "attention_mask"}:
        raise PtqError(f"past keys and values go with input_ids and a mask, not {list(inputs)}")
    ids = inputs["input_ids"].to(device_of(model))
    return ids, inputs.get("attention_mask", torch.ones_like(ids)).to(ids)


def step(ids: Tensor, mask: Tensor, start: int, stop: int, past: Past) -> Batch:
    """Build the inputs of a decoding step over the tokens from `start` to `stop`.

    `past` must cover at least the tokens before `start`, and is cut to those.
    """
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    inputs = {
        "input_ids": ids[:, start:stop],
        "attention_mask": mask[:, :stop],
        "position_ids": positions[:, start:stop],
        PAST: {i: {k: t[:, :, :start] for k, t in pair.items()} for i, pair in past.items()},
    }
    return Batch((), inputs)


def present_of(model: Any, ids: Tensor, mask: Tensor) -> Past:
    """Run the model, and return the keys and values of all tokens. Call it inside `with_past`."""
    return call(model, step(ids, mask, 0, ids.shape[1], {}))["present"]


def first_step(model: Any, batch: Batch, shapes: Mapping[str, Any]) -> dict[str, Tensor]:
    """Turn an ordinary batch into the inputs of a graph that takes a past, with that past empty.

    `shapes` has the shape of each of the graph's inputs.
    """
    ids, mask = tokens_of(model, batch)
    inputs = named_tensors(step(ids, mask, 0, ids.shape[1], {}).kwargs)
    return inputs | empty_past(model, shapes, len(ids))


def empty_past(model: Any, shapes: Mapping[str, Any], samples: int) -> dict[str, Tensor]:
    """A past of no tokens, for a graph whose inputs have these shapes."""
    empty = {}
    for name, _ in past_axes(shapes):
        # A graph that leaves these two axes open takes an empty past with any size there.
        heads, size = (n if isinstance(n, int) else 1 for n in shapes[name][1::2])
        empty[name] = torch.zeros(samples, heads, 0, size, dtype=float_dtype_of(model))
    return empty
