"""Finding the modules that attend, by what they compute, and calibrating their operands."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.walk.calls import Calls
from ptq.errors import PtqError, listing, warn
from ptq.execution.attention import SOFTMAXES, batched_operands, for_each_head
from ptq.execution.batches import Batch, call, calls_watched, named_inputs
from ptq.execution.padding import real_rows, token_masks
from ptq.execution.patching import left_as_it_was
from ptq.layers.attention import CalibratedAttention, QuantAttention, heads_of
from ptq.layers.records import AttentionLayout, QuantizedAttention, scheme_of
from ptq.numerics.activation_ranges import ActivationRanges
from ptq.progress import bar
from ptq.recipe.patterns import matches, require_match
from ptq.recipe.settings import AttentionSpec

_OTHER_FORM = "it is neither scaled_dot_product_attention, nor a matmul, a softmax and a matmul"
_OUT_OF_SIGHT = "nn.MultiheadAttention computes it inside one function"


def calibrate_attention(
    spec: AttentionSpec | None, calls: Calls, folded: Folded
) -> CalibratedAttention | None:
    """One pass of the float model. The folds are in effect, since they rescale the values."""
    if spec is None:
        return None
    model, seen = calls.model, _Observer(calls.model)
    with folded.simulated(model), left_as_it_was(model), seen.watching():
        if calls.function:
            calls.run_function()
        else:
            for batch in bar("Calibrating attention", calls.spool):
                call(model, batch)
    seen.merge(calls.ranks.gather)
    layouts = {n: seen.layouts[n] for n in seen.names if n in seen.layouts.keys() - seen.in_float}
    if not layouts:
        reasons = [f"{name}: {reason}" for name, reason in seen.in_float.items()]
        advice = 'Load a transformers model with attn_implementation="sdpa" or "eager"'
        raise PtqError(
            f"cannot quantize attention: the data reached none in {type(model).__name__} that ptq "
            f"can compute. {listing(reasons, 2, '; ') or advice}. Or set `attention: none`."
        )
    for pattern in spec.exclude:
        require_match("attention.exclude", pattern, list(layouts))
    for reason in dict.fromkeys(seen.in_float.values()):
        names = [name for name, own in seen.in_float.items() if own == reason]
        warn(f"the attention of {listing(names, 3)} stays in float: {reason}")
    excluded = [name for name in layouts if any(matches(p, [name]) for p in spec.exclude)]
    kept = {name: layout for name, layout in layouts.items() if name not in excluded}
    in_float = seen.in_float | dict.fromkeys(excluded, "excluded by the recipe")
    return CalibratedAttention(
        QuantizedAttention(spec=spec, modules=kept, in_float=in_float),
        {n: QuantAttention(spec, own, seen.tensors(n, own, spec)) for n, own in kept.items()},
    )


class _Step(NamedTuple):
    """What a module computed: a batched `matmul`, a `softmax`, or some `other` product."""

    kind: str
    operands: tuple[Tensor, ...] = ()


class _Observer(TorchFunctionMode):
    """Collects each attention's ranges and sums, by its name, operand, heads and width."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.names = model, dict(model.named_modules())
        self.layouts: dict[str, AttentionLayout] = {}
        self.in_float: dict[str, str] = {}
        self.ranges = ActivationRanges()
        self.sums: dict[Any, Any] = defaultdict(int)
        self.counts: dict[Any, int] = defaultdict(int)
        self.masks: list[Tensor] = []
        self.product_rows: tuple[int, ...] = ()
        """Of the latest product. A softmax with other rows, such as a router's, is not of it."""
        self.running: list[tuple[str, list[_Step]]] = []
        """The modules that are running, the innermost last, each with its latest steps."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self.names.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with calls_watched(self.model, self._begin), self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not self.running:
            return result
        name, steps = self.running[-1]
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            self._observe(name, given["query"], given["key"], given["value"], spelled_out=False)
        elif func is F.multi_head_attention_forward:
            self.in_float[name] = _OUT_OF_SIGHT
        elif (operands := batched_operands(func, args, kwargs)) or func is torch.einsum:
            steps.append(_Step("matmul", operands) if operands else _Step("other"))
            self.product_rows = result.shape[-2:-1]
        elif func in SOFTMAXES and result.dim() >= 3 and result.shape[-2:-1] == self.product_rows:
            steps.append(_Step("softmax"))
        return result

    def _begin(self, batch: Batch) -> None:
        self.masks = token_masks(named_inputs(self.model, batch))

    def _enter(self, name: str, *_: Any) -> None:
        self.running.append((name, []))

    def _leave(self, module: nn.Module, *_: Any) -> None:
        """Attention that is spelled out belongs to the innermost module that holds all of it."""
        name, steps = self.running.pop()
        kinds = "".join(step.kind[0] for step in steps)
        if re.search("[mo]s+[mo]", kinds):
            pairs = list(zip(steps[::3], steps[2::3], strict=False))
            is_plain = re.fullmatch("(msm)+", kinds) and not isinstance(module, nn.Sequential)
            if is_plain and all(_are_attention(qk.operands, pv.operands) for qk, pv in pairs):
                for qk, pv in pairs:
                    self._observe(name, qk.operands[0], qk.operands[1].mT, pv.operands[1], True)
            else:
                self.in_float[name] = _OTHER_FORM
            steps = [_Step("inner attention")]
        if self.running:  # with more than these, the outer module is not plain attention anyway
            outer = self.running[-1][1]
            outer += steps if len(outer) < 3 else [_Step(step.kind) for step in steps]

    def _observe(self, name: str, q: Tensor, k: Tensor, v: Tensor, spelled_out: bool) -> None:
        heads = heads_of(q)
        self._note(name, AttentionLayout(heads=heads, width=q.shape[-1], spelled_out=spelled_out))
        for operand, x in zip("qkv", (q, k, v), strict=True):
            is_grouped = x.dim() == 4 and heads % x.shape[1] == 0
            tokens = for_each_head(x, heads).transpose(1, 2).flatten(2) if is_grouped else x
            if len(rows := real_rows(tokens.detach().float(), self.masks)):
                key = name, operand, rows.shape[1] // x.shape[-1], x.shape[-1]
                self.ranges.update(key, rows)
                self.sums[key] = self.sums[key] + rows.sum(dim=0, dtype=torch.float64)
                self.counts[key] += len(rows)

    def _note(self, name: str, layout: AttentionLayout) -> None:
        """Of a module's layouts, the one with the most heads gets the means."""
        both = (self.layouts.get(name, layout), layout)
        self.layouts[name] = max(both, key=lambda x: (x.spelled_out, x.heads, x.width))

    def merge(self, gather: Any) -> None:
        self.ranges.merge(gather)
        parts = gather((self.layouts, self.in_float, dict(self.sums), dict(self.counts)))
        self.sums, self.counts = defaultdict(int), defaultdict(int)
        for layouts, in_float, sums, counts in parts:
            self.in_float = self.in_float | in_float
            for name, layout in list(layouts.items()):
                self._note(name, layout)
            for key, total in sums.items():
                self.sums[key] = self.sums[key] + total
                self.counts[key] += counts[key]

    def tensors(self, name: str, layout: AttentionLayout, spec: AttentionSpec) -> dict[str, Tensor]:
        scheme, found = scheme_of(spec), {}
        for operand in "qkv":
            ends = [
                e.abs().max() for key, e in self.ranges.ends.items() if key[:2] == (name, operand)
            ]
            if not ends or not (amax := torch.stack(ends).max()).isfinite():
                raise PtqError(f"cannot quantize attention: {name} gets NaN, infinity or no token")
            if spec.centre and operand != "v":
                key = name, operand, layout.heads, layout.width
                mean = amax.new_zeros(layout.heads * layout.width) + self.sums[key]
                mean = (mean / max(1, self.counts[key])).float()
                found[f"{operand}_mean"] = mean.reshape(layout.heads, layout.width)
                # At later positions, a rotary embedding turns a channel away from its mean.
                amax = amax + mean.abs().max()
            found[f"{operand}_scale"] = scheme.scale_for(amax)
        return found | {"p_scale": scheme._replace(margin=0).scale_for(torch.ones_like(amax))}


def _are_attention(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether the second matmul's left operand could be the probabilities of the first's scores."""
    if not (first and second):
        return False
    (queries, keys), probabilities = first, second[0]
    fits = probabilities.shape[-2:] == (queries.shape[-2], keys.shape[-1])
    return fits and not ((probabilities < 0) | (probabilities > 1)).any()
