"""Timing a quantized model against float, for each kind of work that it does."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, cause, warn
from ptq.execution.batches import Batch, call, device_of, float_dtype_of, map_leaves, named_inputs
from ptq.execution.patching import inference
from ptq.execution.resizing import resized, with_samples
from ptq.execution.signature import dtype_name
from ptq.measure import timing
from ptq.models.decoding import generates
from ptq.models.hugging_face import is_causal_language_model
from ptq.progress import log

MakeTimer = Callable[..., timing.Timer]


def against_float(
    model: nn.Module,
    example: Batch,
    batch_sizes: Sequence[int],
    compiles: bool,
) -> dict[str, Any]:
    """Time the model and a float copy at each batch size: eager, and compiled if `compiles`."""
    models = {"float": timing.float_twin(model), "qop": model}
    rows = []
    with inference(model):
        for size in batch_sizes:
            batch = with_samples(example, size)
            call(model, batch, f"batch size {size}")
            for work, make in _workloads(model, batch):
                for compiled in (False, True) if compiles else (False,):
                    log.info(f"Timing {work} at batch size {size}{', compiled' * compiled}")
                    row = {"work": work, "batch_size": size, "compiled": compiled}
                    rows.append(row | _measured(models, partial(make, compiled=compiled), compiled))
    device, ids = device_of(model), named_inputs(model, example).get("input_ids")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(float_dtype_of(model)),
        "seq_len": None if ids is None else ids.shape[-1],
        "timings": rows,
    }


def with_tokens(model: nn.Module, batch: Batch, length: int) -> Batch:
    """Resize a batch of text to `length` tokens."""
    ids = named_inputs(model, batch).get("input_ids")
    if ids is None:
        raise PtqError("--seq-len needs a model that takes input_ids")
    return map_leaves(lambda t: resized(t, 1, length) if t.shape == ids.shape else t, batch)


def _workloads(model: nn.Module, batch: Batch) -> Iterator[tuple[str, MakeTimer]]:
    """Yield each workload's name, with a function that makes its timer for a model."""
    ids = named_inputs(model, batch).get("input_ids")
    if ids is None or not (is_causal_language_model(model) and generates(model)):
        yield "forward", partial(timing.forward_timer, batch=batch)
        return
    yield "prompt", partial(timing.forward_timer, batch=batch)
    # Shorten the prompt by the tokens to generate, to stay within the model's length limit.
    yield (
        "generation",
        partial(timing.generation_timer, ids=ids[:, : max(1, ids.shape[1] - timing.NEW_TOKENS)]),
    )


def _measured(models: dict[str, nn.Module], make: MakeTimer, compiled: bool) -> dict[str, Any]:
    if compiled:
        torch.compiler.reset()  # past a few shapes, torch stops compiling and does not say so
    try:
        seconds = timing.medians({name: make(model) for name, model in models.items()})
    except Exception as error:
        if not compiled:
            raise
        warn(f"torch.compile failed, so there are no compiled times: {cause(error)}")
        return dict.fromkeys(("float_ms", "qop_ms", "speedup"))
    times = {f"{name}_ms": 1000 * value for name, value in seconds.items()}
    return times | {"speedup": seconds["float"] / seconds["qop"]}
