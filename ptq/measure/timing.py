"""Timing a quantized model in QOp against the same model in float."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ptq.execution.batches import Batch, device_of, forward, map_leaves
from ptq.execution.patching import patched, twin_of
from ptq.layers import quant_embeddings, quant_layers, swap_layers
from ptq.layers.attention import remove_attention
from ptq.models.kv_cache import remove_caches
from ptq.operators import OPERATORS

NEW_TOKENS = 16
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 50, 2.0

Timer = Callable[[], float]
"""Does the work once, and returns its seconds."""


def float_twin(model: nn.Module) -> nn.Module:
    """Copy the model with torch's float layers in place of the quantized ones.

    The copy is as fast as the original float model, so timing does not have to load that model.
    """
    twin = twin_of(model)
    plain: dict[Any, Any] = {layer: _float_layer(layer) for layer in quant_layers(twin).values()}
    for embedding in sorted(quant_embeddings(twin).values(), key=lambda e: e.holder is not None):
        plain[embedding] = nn.Embedding.from_pretrained(embedding.weight)
        plain[embedding].weight = plain[embedding.holder or embedding].weight
    swap_layers(twin, plain)
    remove_attention(twin)
    remove_caches(twin)
    return twin


def _float_layer(layer: Any) -> nn.Module:
    plain = OPERATORS[layer.geometry.op].float_layer(layer.geometry)
    plain.weight = nn.Parameter(layer.geometry.stock_layout(layer.weight).contiguous(), False)
    plain.bias = layer.bias
    return plain


def medians(timers: Mapping[str, Timer]) -> dict[str, float]:
    """Each timer's median seconds. The timers take turns, so a change in load affects all alike."""
    for timer in timers.values():
        timer(), timer()  # to compile, and to fill caches
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in _rounds():
        for name, timer in timers.items():
            times[name].append(timer())
    return {name: statistics.median(each) for name, each in times.items()}


def _rounds() -> Iterator[int]:
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _SECONDS:
            return
        yield done


def now(device: torch.device) -> float:
    """Read the clock, once the device has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def timer_of(work: Callable[[], Any], device: torch.device) -> Timer:
    def timer() -> float:
        start = now(device)
        work()
        return now(device) - start

    return timer


def forward_timer(model: nn.Module, batch: Batch, compiled: bool) -> Timer:
    device = device_of(model)
    run = partial(forward, model, map_leaves(lambda tensor: tensor.to(device), batch))
    if not compiled:
        return timer_of(run, device)
    fast = torch.compile(model.forward, dynamic=False)

    def run_compiled() -> None:
        with patched("forward", [(model, fast)]):
            run()

    return timer_of(run_compiled, device)


def generation_timer(model: Any, ids: torch.Tensor, compiled: bool) -> Timer:
    """A timer of the seconds per generated token. The prompt and first token are not counted."""
    device, prompt = device_of(model), model.forward
    step = torch.compile(prompt, dynamic=False) if compiled else prompt
    options = {"cache_implementation": "static", "disable_compile": True} if compiled else {}
    options |= {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
    options |= {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "use_cache": True}
    ids, marks = ids.to(device), list[float]()

    def marked(*args: Any, **kwargs: Any) -> Any:
        result = (step if marks else prompt)(*args, **kwargs)
        marks.append(now(device))
        return result

    marked.__wrapped__ = prompt  # type: ignore[attr-defined]  # generate reads the signature

    def timer() -> float:
        marks.clear()
        with patched("forward", [(model, marked)]):
            model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return (marks[-1] - marks[0]) / (len(marks) - 1)

    return timer
