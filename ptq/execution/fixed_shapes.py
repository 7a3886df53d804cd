"""Running batches of any size through a graph whose batch size or length is fixed."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.errors import PtqError
from ptq.execution.resizing import resized

Tensors = dict[str, Tensor]


def run_fitted(
    run: Callable[[Tensors], Tensors], shapes: Mapping[str, Sequence[object]], inputs: Tensors
) -> Tensors:
    """Call `run` on inputs of any batch size, for a graph whose input shapes are `shapes`.

    If the graph's batch size is fixed, the samples run in groups of that size. If its sequence
    length is fixed, shorter text is padded. The outputs are cut back to match the inputs.
    """
    if inputs.keys() != shapes.keys():
        return run(inputs)  # the runtime names what is missing
    mask, length = inputs.get("attention_mask"), [*shapes.get("attention_mask", ()), 0, 0][1]
    if mask is not None and isinstance(length, int) and mask.dim() == 2 and mask.shape[1] < length:
        short = {n for n, t in inputs.items() if t.shape == mask.shape and shapes[n][1] == length}
        padded = {name: F.pad(inputs[name], (0, length - mask.shape[1])) for name in short}
        outputs = run_fitted(run, shapes, inputs | padded).items()
        return {n: t[:, : mask.shape[1]] if t.shape[1:2] == (length,) else t for n, t in outputs}

    for name, tensor in inputs.items():
        pairs = zip(shapes[name][1:], tensor.shape[1:], strict=False)
        if any(isinstance(fixed, int) and fixed != size for fixed, size in pairs):
            advice = f" Pass --seq-len {shapes[name][1]}." if name == "input_ids" else ""
            raise PtqError(
                f"the file takes {name} as {list(shapes[name])}, and the data gives "
                f"{list(tensor.shape)}.{advice}"
            )
    first = next((name for name in inputs if shapes[name]), None)
    group, count = (shapes[first][0], len(inputs[first])) if first else (None, 0)
    if not isinstance(group, int) or group == count:
        return run(inputs)
    batched = [name for name, tensor in inputs.items() if tensor.shape[:1] == (count,)]
    parts = []
    for start in range(0, count, group):
        samples = {name: resized(inputs[name][start : start + group], 0, group) for name in batched}
        parts.append(run(inputs | samples))
    return {n: torch.cat([torch.atleast_1d(part[n]) for part in parts])[:count] for n in parts[0]}
