"""Refusing sizes that the model or the machine cannot take, before any tensor has them."""

from collections.abc import Mapping, Sequence
from math import prod

import psutil
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, graph_inputs, named_inputs
from ptq.execution.hooks import outputs_hooked
from ptq.execution.patching import left_as_it_was
from ptq.execution.resizing import Axis


def most_positions(model: nn.Module) -> int | None:
    """The most tokens that the model's config, or its graph, says it takes. Or else None."""
    _, ids = graph_inputs(model).get("input_ids", (None, None))
    if ids and len(ids) == 2 and ids[1]:
        return ids[1]
    config = getattr(model, "config", None)
    if hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    keys = ("max_position_embeddings", "max_target_positions")
    limits = (getattr(config, key, None) for key in keys)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def require_within_positions(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise if the text inputs, at these shapes, are longer than the model takes."""
    limit = most_positions(model)
    for name, shape in shapes.items():
        axis = 2 if name.startswith("past_key_values") else 1
        is_text = name.endswith(("input_ids", "inputs_embeds")) or axis == 2
        is_text = is_text or (name == "attention_mask" and "input_ids" in shapes)
        if is_text and limit is not None and len(shape) > axis and shape[axis] > limit:
            raise PtqError(f"{name} has {shape[axis]} positions, past the model's limit of {limit}")


def require_within_limits(model: nn.Module, batch: Batch, sizes: Mapping[Axis, int]) -> None:
    """Raise if the batch, with these axes at these sizes, is too long or too large to run.

    The memory is a low estimate, from the batch as it is: the outputs of all the linear layers and
    convolutions, which the checks keep, or the scores of one attention over a text or a sound.
    """
    inputs = named_inputs(model, batch)
    shapes = {
        n: [sizes.get((n, i), size) for i, size in enumerate(t.shape)] for n, t in inputs.items()
    }
    growths = {name: prod(shapes[name]) / max(1, inputs[name].numel()) for name in inputs}
    if max(growths.values(), default=0) <= 1:
        return
    require_within_positions(
        model, {n: s for n, s in shapes.items() if n == "input_ids" or growths[n] > 1}
    )
    name, outputs = max(growths, key=growths.__getitem__), _layer_outputs(model, batch)
    needed = growths[name] * sum(output.nbytes for output in (*outputs, inputs[name]))
    heads = getattr(getattr(model, "config", None), "num_attention_heads", None)
    if isinstance(heads, int) and inputs[name].dim() == 2:
        length = max((y.shape[1] for y in outputs[-3:] if y.dim() == 3), default=0)
        length = length * shapes[name][1] // inputs[name].shape[1]
        scores = shapes[name][0] * heads * length**2
        needed = max(needed, 2 * 4 * scores)  # in float32, before and after softmax
    if needed > (memory := psutil.virtual_memory().total) / 2:
        raise PtqError(
            f"{name} at {shapes[name]} would take at least {needed / 1e9:,.0f} GB, and this "
            f"machine has {memory / 1e9:.0f} GB in all. Choose a smaller size."
        )


def _layer_outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    """The shapes and dtypes of what the model's linear layers and convolutions give, in order."""
    outputs: list[Tensor] = []
    layers = [
        m for m in model.modules() if hasattr(m, "out_features") or hasattr(m, "out_channels")
    ]

    def note(_: nn.Module, output: object) -> None:
        outputs.extend([output.to("meta")] if isinstance(output, Tensor) else [])

    with left_as_it_was(model), outputs_hooked(layers, note):
        call(model, batch)
    return outputs
