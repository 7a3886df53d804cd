"""How the errors in a layer's output channels combine on their way to the block's output.

GPTQ counts each output channel's error alike and apart. But attention sees a query's error only
along the keys, so an error in one channel can cancel that in another. The output Hessian, Σ g gᵀ,
shows how. Here g is the gradient at the layer's output of a random direction in the block's.
It is kept for tiles of neighbouring channels, which hold an attention head.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from math import gcd

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.walk.calls import Run
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block, output_rows
from ptq.errors import warn
from ptq.execution.backward import attempted_backward, outside_inference_mode
from ptq.execution.hooks import outputs_hooked
from ptq.execution.patching import left_as_it_was, seeded

_LARGEST_TILE, _SMALLEST_TILE = 128, 8
_ENOUGH_ROWS = 2048
_LOUDEST = 4.0  # a token's gradient counts for at most this many times the median one


def observe_gradients(
    block: Block,
    layers: Sequence[LayerProgress],
    masks: Mapping[int, list[Tensor]],
    ranks: ProcessGroup,
) -> None:
    """Give each guided layer its `output_hessian`. `masks` has each batch's token masks."""
    guided = {layer.candidate.module: layer for layer in layers if _is_guided(layer.candidate)}
    if block.module is None or not guided:  # outside the blocks, it would run the whole model
        return
    with outside_inference_mode():
        sums = {module: _zeros(layer) for module, layer in guided.items()}
    rows, failures = 0, list[str]()
    with left_as_it_was(block.model), seeded():
        for index, run in enumerate(islice(block.runs(), block.batch_limit)):
            with outside_inference_mode(), attempted_backward(failures):
                rows += _add_batch(sums, run, masks.get(index, []))
            if failures or rows * ranks.size >= _ENOUGH_ROWS:
                break
    if failures := [each for own in ranks.gather(failures) for each in own]:
        warn(f"rounding is not guided in a block that gives no gradient: {failures[0]}")
        return
    for module, layer in guided.items():
        layer.output_hessian = ranks.add_up(sums[module], layer.owner)


def _is_guided(layer: Candidate) -> bool:
    """Experts and convolutions feed no attention head."""
    has_tiles = gcd(layer.geometry.shape[0], _LARGEST_TILE) >= _SMALLEST_TILE
    is_plain = not (layer.routed or layer.geometry.spatial)
    return layer.settings.weights.guided and has_tiles and is_plain


def _zeros(layer: LayerProgress) -> Tensor:
    channels = layer.candidate.geometry.shape[0]
    size = gcd(channels, _LARGEST_TILE)
    return layer.stats.sample.new_zeros(channels // size, size, size)


def _add_batch(sums: Mapping[nn.Module, Tensor], run: Run, masks: list[Tensor]) -> int:
    """Add one batch to each layer's sum, and return its number of rows."""
    taps: list[tuple[nn.Module, Tensor]] = []

    def tap(module: nn.Module, output: Tensor) -> Tensor:
        taps.append((module, zeros := torch.zeros_like(output, requires_grad=True)))
        return output + zeros

    with outputs_hooked(sums, tap):
        rows = output_rows(run(), masks)
    if not (taps and len(rows)):
        return 0
    # Each row's error counts relative to the row, as a norm will see it.
    sizes = rows.detach().norm(dim=1, keepdim=True)
    sizes = (sizes / sizes.median()).nan_to_num(1).clamp(min=1)
    direction = torch.randn_like(rows) / sizes
    found = torch.autograd.grad(rows, [z for _, z in taps], direction, allow_unused=True)
    for (module, _), gradient in zip(taps, found, strict=True):
        if gradient is not None and gradient.numel():
            g = gradient.float().reshape(-1, gradient.shape[-1]).nan_to_num(0, 0, 0)
            norms = g.norm(dim=1, keepdim=True)
            typical = norms.where(norms > 0, torch.nan).nanmedian()  # padding has no gradient
            g *= (_LOUDEST * typical / norms).nan_to_num_(1.0).clamp_(max=1)
            tiles = g.T.unflatten(0, sums[module].shape[:2])
            sums[module].baddbmm_(tiles, tiles.mT)
    return len(rows)
