"""How much of the model's distance from float each layer causes, from one backward pass.

To second order, an error d in a layer's output adds E[(g·d)²] / 2 to the distance, where g is the
gradient there of a random direction whose covariance is the distance's curvature. For KL, that is
the Fisher matrix of the predictions. A layer's own relative error is a poor guide: the layers
after it may ignore that error, or multiply it a hundredfold.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptq.calibrate.held_out import Labelled
from ptq.calibrate.solution import Solution
from ptq.calibrate.transform.batchnorm import norms_merged
from ptq.errors import listing, warn
from ptq.execution import paging
from ptq.execution.attention import QK, redirected
from ptq.execution.backward import attempted_backward, outside_inference_mode
from ptq.execution.batches import call, map_leaves, named_outputs
from ptq.execution.hooks import inputs_hooked, outputs_hooked
from ptq.execution.patching import inference, patched, seeded
from ptq.execution.spool import Spool
from ptq.layers import QuantLayer, parts_of
from ptq.layers.attention import QuantAttention
from ptq.measure.meaning import Meaning, Reading
from ptq.measure.terms import LEAST_SQNR, SINGLE_SCORE
from ptq.progress import bar


class Effect(NamedTuple):
    """What a layer adds to the distance. Only the ratios between these are used."""

    total: float = 0.0
    of_weights: float = 0.0
    """If its input were not rounded."""
    if_dynamic: float = 0.0
    """If its input had a scale for each token."""


def effects(
    solution: Solution,
    meaning: Meaning,
    batches: Sequence[Labelled],
    metric: str,
    may_be_dynamic: Container[str],
) -> dict[str, Effect]:
    """The effect on `metric` of each quantized layer, embedding and attention, in float."""
    model, quantized = solution.model, solution.replacements
    names = {module: name for name, module in model.named_modules() if module in quantized}
    inputs: dict[nn.Module, Tensor] = {}
    taps: list[tuple[str, Tensor]] = []
    sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, 3, dtype=torch.float64))
    local: dict[str, float] = {}

    def tap(module: nn.Module, y: Tensor) -> Tensor:
        layer, name = quantized[module], names[module]
        with torch.no_grad(), paging.resident(paging.own_tensors([layer])):
            outputs = _outputs(layer, inputs.pop(module), name in may_be_dynamic)
            errors = torch.stack([(each - y).to(y.dtype) for each in outputs])
        return tapped(name, y, errors, -1 - layer.record.geometry.spatial)

    def tap_attention(name: str, own: QuantAttention, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        y = a.float() @ b.float()
        with torch.no_grad():
            error = own(matmul, a, b) - y
            if matmul == QK and not own.layout.spelled_out:  # its scores lack a row's constant
                error -= error.mean(dim=-1, keepdim=True)
        return tapped(name, y, error[None], -1)

    def tapped(name: str, y: Tensor, errors: Tensor, channels: int) -> Tensor:
        """Add each error to the output, times a zero whose gradient is then g·d for each token."""
        errors, shape = errors.nan_to_num_(), list(errors.shape)
        local[name] = (errors[0].float().norm() / y.float().norm()).nan_to_num().item() ** 2
        shape[channels] = 1
        taps.append((name, zeros := errors.new_zeros(shape, requires_grad=True)))
        return y + (zeros * errors).sum(dim=0)

    attentions = []
    for name, own in solution.attention.modules.items() if solution.attention else ():
        owner, multiply = model.get_submodule(name), partial(tap_attention, name, own)
        attentions.append((owner, redirected(owner, multiply, own.layout.spelled_out)))

    generator, failures = torch.Generator().manual_seed(0), list[str]()
    # The first hook runs before the folds are taken out of the input, and the last after they are
    # put into the output. So both see what the quantized layer would.
    with (
        outside_inference_mode(),
        inference(model),
        norms_merged(solution.norms),
        inputs_hooked(names, inputs.__setitem__),
        solution.folded.simulated(model),
        patched("forward", attentions),
    ):
        for batch, labels in bar("Ranking layers", batches):
            with _saved_on_disk(model), attempted_backward(failures):
                with outputs_hooked(names, tap), seeded():
                    batch = map_leaves(Tensor.clone, batch)  # it may be from inference mode
                    outputs = named_outputs(call(meaning.model, batch))
                (reading,) = meaning.read(batch, labels, outputs)
                output, direction = _direction(reading, metric, generator)
                wanted = [zeros for _, zeros in taps]
                found = torch.autograd.grad(output, wanted, direction, allow_unused=True)
                for name, share in _shares([name for name, _ in taps], found):
                    sums[name] += share
            taps.clear()
    if failures:
        warn(f"the backward pass that ranks layers failed: {failures[0]}")
    return _with_guesses({name: Effect(*each.tolist()) for name, each in sums.items()}, local)


def _shares(names: Sequence[str], gradients: Sequence[Tensor | None]) -> list[tuple[str, Tensor]]:
    """The fields of `Effect` for each call of a layer, as shares of the batch's whole effect.

    The estimate can be hundreds of times too high on one batch, which must not outvote the others.
    """
    found = []
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            each = gradient.float().flatten(1).square().nansum(dim=1).cpu().double()
            found.append((name, each[[0, min(1, len(each) - 1), -1 if len(each) > 2 else 0]]))
    total = sum(each[0].item() for _, each in found) or 1
    return [(name, (each / total).nan_to_num()) for name, each in found]


def _outputs(layer: Any, x: Tensor, dynamic: bool) -> Iterator[Tensor]:
    """The layer's output for each field of `Effect`, as far as those differ."""
    yield layer(x := x.detach())
    if isinstance(layer, QuantLayer) and (parts := parts_of(layer)).inputs.rounds:
        yield parts.unrounded_output(parts.inputs.transform(x, parts.geometry.spatial))
        if dynamic:
            per_token = parts.inputs.scheme._replace(block_rows=1)
            inputs = parts.inputs._replace(scheme=per_token, scale=None)
            yield parts.unrounded_output(inputs.fake_quantize(x))


def _direction(reading: Reading, metric: str, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The output that the metric compares, and a random direction in it."""

    def signs(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like.device).sign()

    if metric == "kl" and (scores := reading.scores) is not None and reading.scored is not None:
        # Its covariance is the softmax's Fisher matrix, diag(p) - p pᵀ. So is that of the gradient
        # for a sampled class, but that gives a far noisier estimate.
        p = (scores := scores[reading.scored]).detach().float().softmax(dim=-1)
        noise = p.sqrt() * signs(p)
        return scores, (noise - p * noise.sum(dim=-1, keepdim=True)).to(scores.dtype)
    output: Any = reading.embedding if metric == "embedding_cosine" else reading.others
    if metric == LEAST_SQNR:  # each output counts alike, however small it is
        output = torch.cat([_by_its_size(part) for part in output.split(reading.widths, 1)], dim=1)
        return output, signs(output)
    if metric == "embedding_cosine":
        output = F.normalize(output.float())
    elif metric != SINGLE_SCORE:  # an error in the output's size counts too
        output = output.float().nan_to_num(0, 0, 0)
        output = output / output.detach().norm(dim=1, keepdim=True).clamp(min=1e-30)
    return output, signs(output).to(output.dtype)


def _by_its_size(output: Tensor) -> Tensor:
    output = output.float().nan_to_num(0, 0, 0)
    return output / output.detach().norm().clamp(min=1e-30)


def _with_guesses(found: dict[str, Effect], local: dict[str, float]) -> dict[str, Effect]:
    """Rank the layers that got no gradient by their own relative errors, on the same scale."""
    if missing := [name for name in local if name not in found]:
        warn(f"no gradient reaches {listing(missing, 3)}, so repairs go by their own errors")
    ratios = [effect.total / local[name] for name, effect in found.items() if local[name]]
    ratio = median(ratios) if ratios else 1
    return found | {name: Effect(ratio * local[name], 0, ratio * local[name]) for name in missing}


def _saved_on_disk(model: nn.Module) -> AbstractContextManager[None]:
    return _spooled_for_backward() if paging.is_paged(model) else nullcontext()


@contextmanager
def _spooled_for_backward() -> Iterator[None]:
    """Keep the backward pass of a streamed model from holding every weight and activation."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        weight = tensor if tensor._base is None else tensor._base
        if paging.source_of(weight):
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: paging.paged_in(weight).as_strided(*layout)
        spool.append(tensor)
        return partial(spool.__getitem__, len(spool) - 1)

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda read: read())
    with closing(Spool(streamed=True)) as spool, hooks:
        yield
