"""Computing everything around the quantized layers in half precision, where that is safe."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, cause
from ptq.execution.batches import (
    Batch,
    call,
    float_dtype_of,
    map_leaves,
    named_outputs,
    named_tensors,
)
from ptq.execution.patching import inference, seeded, twin_of
from ptq.execution.signature import dtype_name
from ptq.export.features import recipe_of
from ptq.layers.base import FixedDtypeBuffers, QuantModule
from ptq.layers.records import record_of
from ptq.layers.swap import inputs_unrounded
from ptq.measure.ceiling import share_of_ceiling
from ptq.measure.estimates import summed_up
from ptq.measure.meaning import Meaning
from ptq.measure.terms import batch_terms
from ptq.models.kv_cache import cache_unrounded
from ptq.models.pooling import pooling_of
from ptq.recipe import Recipe

HALVES = (torch.float16, torch.bfloat16)
"""The more precise one first."""
_MOST_OF_RANGE = 1 / 4  # other inputs than the ones at hand may give larger values
_MOST_OF_CEILING = 0.05


def half_twin(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy in this dtype that shares the codes. Only its past has that dtype to the caller.

    As in a model that transformers loads so, buffers that are not saved stay in float32.
    Those are constants such as RoPE's frequencies, which need their precision.
    """

    narrowed = partial(_converted, torch.float32, dtype)

    @cache  # by identity, so that tied weights stay tied
    def halved(tensor: Tensor) -> Tensor:
        half = narrowed(tensor.detach())
        return nn.Parameter(half, False) if isinstance(tensor, nn.Parameter) else half

    twin = twin_of(model)
    for module in twin.modules():
        if isinstance(module, QuantModule):
            module.float_dtype = dtype
        elif not isinstance(module, FixedDtypeBuffers):  # scales stay in float32
            tensors: Any
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        tensors[name] = halved(tensor)
    twin.register_forward_pre_hook(lambda _, *given: map_leaves(narrowed, given), with_kwargs=True)
    twin.register_forward_hook(partial(_outputs_widened, dtype))
    return twin


def _converted(old: torch.dtype, new: torch.dtype, x: Tensor) -> Tensor:
    return x.to(new) if x.dtype == old else x


def _outputs_widened(dtype: torch.dtype, _: nn.Module, __: Any, result: Any) -> Any:
    if isinstance(result, dict) and result.keys() == {"logits", "present"}:
        return result | {"logits": result["logits"].float()}
    return map_leaves(partial(_converted, dtype, torch.float32), result)


def objection(model: nn.Module, twin: nn.Module, batches: Sequence[Batch]) -> str | None:
    """Why the `half_twin` should not stand in for the model. None if it may.

    Nothing is rounded to 8 bits here but the weights, so the distance is the twin's dtype's alone.
    """
    meaning, terms, peaks = Meaning(model, None, pooling_of(model)), [], [0.0]
    name = dtype_name(dtype := float_dtype_of(twin))

    def watch(_: nn.Module, __: Any, result: Any) -> None:
        halves = (t for t in named_tensors(result).values() if t.dtype == dtype)
        peaks.extend(t.abs().nan_to_num(torch.inf).max().item() for t in halves if t.numel())

    def outputs(of: nn.Module, batch: Batch) -> dict[str, Tensor]:
        with inference(of), inputs_unrounded(of), cache_unrounded(of), seeded():
            return named_outputs(call(of, batch))

    hooks = [module.register_forward_hook(watch, prepend=True) for module in twin.modules()]
    try:
        for batch, labels in (meaning.as_used(batch, None) for batch in batches):
            expected, found = outputs(model, batch), outputs(twin, batch)
            if [t.dtype for t in found.values()] != [t.dtype for t in expected.values()]:
                return "its outputs would change their types"
            terms.append(batch_terms(meaning, batch, labels, expected, found))
        figures = summed_up(terms).figures()
    except PtqError as error:
        return cause(error)
    finally:
        for hook in hooks:
            hook.remove()
    if max(peaks) > _MOST_OF_RANGE * torch.finfo(dtype).max:
        return f"its values reach {max(peaks):,.0f}, too near the end of {name}'s range"
    ceiling, so_far = recipe_of(model).quality, record_of(model).distance
    added = share_of_ceiling(figures, ceiling or Recipe.load({}).quality)
    used = share_of_ceiling(so_far, ceiling) if ceiling and so_far else 0
    if added > min(_MOST_OF_CEILING, 1 - used):
        return f"{name} would take {added:.1%} of the quality ceiling, on top of {used:.1%}"
    return None
