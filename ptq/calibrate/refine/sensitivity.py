"""How much KL each layer adds, for all layers from one backward pass.

To second order, an error d in a layer's output adds E[(g·d)²] / 2, where g is the gradient there
of a random direction whose covariance is the Fisher matrix of the model's predictions.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import explained
from ptq.execution.batches import Batch, call, device_of, named_outputs
from ptq.execution.patching import inference
from ptq.layers import QuantLayer
from ptq.measure.evaluation import class_last, real_positions
from ptq.measure.sequences import Sequences
from ptq.progress import bar


def sensitivities(
    model: nn.Module,
    variants: Mapping[str, Sequence[QuantLayer]],
    batches: Iterable[Batch],
    logits: str,
) -> dict[str, list[float]]:
    """For each layer of the float model, the KL that each of its quantized variants would add."""
    totals = {name: [0.0] * len(layers) for name, layers in variants.items()}
    # Added to every layer's output. Differentiating with respect to it sends a gradient through
    # each of those outputs, without computing the gradient of any parameter.
    zero = torch.zeros((), device=device_of(model), requires_grad=True)
    generator, predictions = torch.Generator().manual_seed(0), 0
    sequences = Sequences(model)
    masked = [(batch, sequences.masks_in(batch)(logits)) for batch in batches]

    def score(name: str, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        for index, layer in enumerate(variants[name]):
            effect = layer.geometry.channels_last((layer(x) - y).float() * gradient).sum(dim=-1)
            totals[name][index] += effect.square().sum().item() / 2

    def watch(name: str, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        x = args[0] if args else next(iter(kwargs.values()))
        watched = y + zero
        if watched.requires_grad:
            watched.register_hook(partial(score, name, x.detach().clone(), y.detach()))
        return watched

    with inference(model), torch.enable_grad(), ExitStack() as hooks:
        for name in variants:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(watch, name), with_kwargs=True))
        for batch, masks in bar("Ranking layers", masked):
            scores = class_last(named_outputs(call(model, batch))[logits])
            real = real_positions(scores, masks)
            direction = _fisher_direction(scores.detach(), generator) * real[..., None]
            with explained("ranking the layers needs the model's gradient", RuntimeError):
                torch.autograd.grad(scores, zero, direction.to(scores.dtype))
            predictions += int(real.sum())
    return {name: [kl / max(1, predictions) for kl in kls] for name, kls in totals.items()}


def _fisher_direction(scores: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a random direction whose covariance is the softmax's Fisher matrix, diag(p) - p pᵀ.

    The gradient for a sampled class has that covariance too, but gives a far noisier estimate.
    """
    p = scores.float().softmax(dim=-1)
    noise = p.sqrt() * torch.randn(p.shape, generator=generator).to(p.device).sign()
    return noise - p * noise.sum(dim=-1, keepdim=True)
