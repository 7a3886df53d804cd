"""Refusing sizes that the model or the machine cannot take, before any tensor has them."""

from collections.abc import Mapping
from math import prod

import psutil
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, named_inputs, named_tensors
from ptq.execution.hooks import outputs_hooked
from ptq.execution.patching import left_as_it_was
from ptq.execution.resizing import Axis

_TOKEN_INPUTS = ("input_ids", "attention_mask", "inputs_embeds", "position_ids", "token_type_ids")


def most_positions(model: nn.Module) -> int | None:
    """The most tokens that the model's config says it takes. None if it states no limit."""
    config = getattr(model, "config", None)
    if hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    keys = ("max_position_embeddings", "max_target_positions")
    limits = (getattr(config, key, None) for key in keys)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def require_within_limits(model: nn.Module, batch: Batch, sizes: Mapping[Axis, int]) -> None:
    """Raise if the batch, with these axes at these sizes, is too long or too large to run."""
    inputs, limit = named_inputs(model, batch), most_positions(model)
    shapes = {
        n: [sizes.get((n, i), size) for i, size in enumerate(t.shape)] for n, t in inputs.items()
    }
    grown = [name for name in inputs if prod(shapes[name]) > inputs[name].numel()]
    pairs = 0
    for name, shape in shapes.items():
        axis = 2 if name.startswith("past_key_values") else 1
        is_text = "input_ids" in inputs and (name.endswith(_TOKEN_INPUTS) or axis == 2)
        if len(shape) > axis and (name, axis) in sizes and (is_text or name.endswith("input_ids")):
            if limit is not None and shape[axis] > limit:
                raise PtqError(
                    f"{name} would have {shape[axis]} positions, past the model's limit of {limit}"
                )
            pairs = max(pairs, shape[0] * shape[1] ** 2 * name.endswith("input_ids"))
    if not grown:
        return
    growth, name = max((prod(shapes[name]) / max(1, inputs[name].numel()), name) for name in grown)
    # At the least, the largest activation has to fit, and a float32 mask of all pairs of tokens.
    needed = max(growth * _largest_activation(model, batch), 4 * pairs)
    if needed > (memory := psutil.virtual_memory().total) / 4:
        raise PtqError(
            f"{name} at {shapes[name]} takes {needed / 1e9:,.0f} GB for a single tensor inside the "
            f"model, and this machine has {memory / 1e9:.0f} GB in all. Choose a smaller size."
        )


def _largest_activation(model: nn.Module, batch: Batch) -> int:
    largest = max((tensor.nbytes for tensor in named_tensors(batch).values()), default=0)

    def note(_: nn.Module, output: object) -> None:
        nonlocal largest
        largest = max(largest, output.nbytes if isinstance(output, Tensor) else 0)

    with left_as_it_was(model), outputs_hooked(model.modules(), note):
        call(model, batch)
    return largest
