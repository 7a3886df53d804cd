"""Attention with the four operands of its two matmuls in FP8, each with one static scale.

    QDQ = (codes_a * scale_a) @ (codes_b * scale_b)
    QOp = (codes_a @ codes_b) * (scale_a * scale_b)

Queries and keys cause nearly all the error, and much of their size is a constant of each head. So
their calibrated means are taken out before they are rounded, and put back in float:

    q·k = (q - q̄)·(k - k̄) + q̄·(k - k̄) + q·k̄

That holds for any q̄ and k̄, so means that do not suit an input cost only precision.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.execution.attention import PV, QK, for_each_head, redirected
from ptq.execution.patching import patched
from ptq.layers.base import FixedDtypeBuffers, no_autocast
from ptq.layers.records import (
    AttentionLayout,
    QuantizedAttention,
    amend_record,
    scheme_of,
)
from ptq.numerics.quantizer import Quantizer
from ptq.recipe.settings import AttentionSpec

CHILD = "ptq_attention"
"""The name of the `QuantAttention` inside the module whose attention it computes."""


class QuantAttention(FixedDtypeBuffers):
    """Computes the matmuls of one module's attention.

    Its buffers are `q_scale`, `k_scale`, `p_scale` and `v_scale` and, if it centres, `q_mean` and
    `k_mean`, as [heads, width].
    """

    q_mean: Tensor | None
    k_mean: Tensor | None

    def __init__(
        self, spec: AttentionSpec, layout: AttentionLayout, tensors: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self.scheme, self.layout, self.qop = scheme_of(spec), layout, False
        for key in ("q_scale", "k_scale", "p_scale", "v_scale", "q_mean", "k_mean"):
            self.register_buffer(key, tensors.get(key))

    @property
    def centres(self) -> bool:
        return self.q_mean is not None

    def scale(self, operand: str) -> Tensor:
        return self.get_buffer(f"{operand}_scale")

    def quantizer(self, operand: str) -> Quantizer:
        return Quantizer(self.scheme, self.scale(operand))

    def forward(self, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` in float32, where `matmul` is `QK` or `PV`."""
        heads = self.layout.heads
        if a.dim() == 4 and a.shape[1] != heads and a.shape[1] * a.shape[2] == heads:
            # For a single token, transformers passes a group's heads as the rows of one head.
            y = self(matmul, a.reshape(len(a), heads, 1, a.shape[3]), for_each_head(b, heads))
            return y.reshape(*a.shape[:3], y.shape[3])
        with no_autocast(a):
            a, b = a.float(), b.float()
            if a.shape[:-2] != b.shape[:-2]:
                batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
                a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
            if matmul != QK or (means := self._means_for(a)) is None:
                return self._batched(matmul, a, b)
            q_mean, k_mean = means
            keys = b - k_mean
            scores = self._batched(matmul, a - q_mean, keys) + q_mean @ keys
            # q·k̄ is the same for all of a query's keys, so a plain softmax ignores it. Attention
            # that is spelled out may have more before its softmax, such as a cap on the scores.
            return scores + a @ k_mean if self.layout.spelled_out else scores

    def product(self, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        """The product of two float32 batches of matrices, as QOp or QDQ by the module's mode."""
        return (self.qop_product if self.qop else self.qdq_product)(matmul, a, b)

    def qdq_product(self, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        """Fake quantization: round both operands, then multiply in float."""
        return torch.bmm(self._rounded(matmul[0], a), self._rounded(matmul[1], b))

    def qop_product(self, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        """Multiply the codes, then rescale. torch has no batched FP8 matmul, so they are floats."""
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            return self.qdq_product(matmul, a, b)
        left, right = map(self.scale, matmul)
        return torch.bmm(self.scheme.round(a, left), self.scheme.round(b, right)) * (left * right)

    def _rounded(self, operand: str, x: Tensor) -> Tensor:
        quantizer = self.quantizer(operand)
        return quantizer.straight_through(x) if x.requires_grad else quantizer.fake_quantize(x)

    def _batched(self, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        """The batch and the heads become one axis. With two, IREE multiplies in float32."""
        y = self.product(matmul, *(x[None].flatten(0, -3) for x in (a, b)))
        return y.reshape(*a.shape[:-1], b.shape[-1])

    def _means_for(self, queries: Tensor) -> tuple[Tensor, Tensor] | None:
        """q̄ and k̄, shaped like the queries and the transposed keys.

        None if these have other heads than those of calibration. The scales allow for that.
        """
        if self.q_mean is None or self.k_mean is None or queries.shape[-1] != self.layout.width:
            return None
        heads, own = heads_of(queries), self.layout.heads
        if heads == own == 1:
            return self.q_mean, self.k_mean.T
        if heads == own:
            return self.q_mean[:, None], self.k_mean[:, :, None]
        return None

    def extra_repr(self) -> str:
        return f"{self.scheme.format.name}, mode={'qop' if self.qop else 'qdq'}"


def heads_of(x: Tensor) -> int:
    """Only a [batch, heads, tokens, width] tensor shows its heads. Any other counts as one head."""
    return x.shape[1] if x.dim() == 4 else 1


class CalibratedAttention(NamedTuple):
    """A model's quantized attention, apart from the model."""

    record: QuantizedAttention
    modules: dict[str, QuantAttention]
    """By the name of the module that attends."""

    @classmethod
    def unset(cls, record: QuantizedAttention) -> "CalibratedAttention":
        """With tensors of the right shapes, for those of a checkpoint to replace."""
        modules = {}
        for name, layout in record.modules.items():
            tensors = {f"{operand}_scale": torch.ones(()) for operand in "qkpv"}
            for operand in "qk" * record.spec.centre:
                tensors[f"{operand}_mean"] = torch.zeros(layout.heads, layout.width)
            modules[name] = QuantAttention(record.spec, layout, tensors)
        return cls(record, modules)

    def apply(self, model: nn.Module) -> ExitStack:
        """Put it into the model. Closing the result undoes that."""
        owners = {model.get_submodule(name): module for name, module in self.modules.items()}
        for owner, module in owners.items():
            owner.add_module(CHILD, module.train(owner.training))
            vars(owner)["forward"] = redirected(owner, module, module.layout.spelled_out)
        amend_record(model, attention=self.record)
        undo = ExitStack()
        undo.callback(remove_attention, model)
        return undo


def remove_attention(model: nn.Module) -> None:
    """Make the model's attention float again."""
    for owner in map(model.get_submodule, quant_attentions(model)):
        del owner._modules[CHILD]
        vars(owner)["forward"] = inner = vars(owner)["forward"].__wrapped__
        if getattr(inner, "__func__", None) is type(owner).forward:
            del vars(owner)["forward"]
    amend_record(model, attention=None)


def quant_attentions(model: nn.Module) -> dict[str, QuantAttention]:
    """Each `QuantAttention`, by the name of the module whose attention it computes."""
    found = model.named_modules()
    return {n.rpartition(".")[0]: m for n, m in found if isinstance(m, QuantAttention)}


def quant_matmuls(model: nn.Module) -> dict[str, tuple[QuantAttention, str]]:
    """By its name in checks and graphs, each matmul's module, and whether it is `QK` or `PV`."""
    found = quant_attentions(model).items()
    return {_named(name, each): (module, each) for name, module in found for each in (QK, PV)}


def products_replaced(
    model: nn.Module, product: Callable[[str, QuantAttention, str, Tensor, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """While this is open, `product` stands in for `QuantAttention.product`.

    Before that method's own arguments, it gets the matmul's name in checks and graphs, such as
    `layers.0.self_attn.qk`, and the `QuantAttention`.
    """

    def bound(owner: str, module: QuantAttention, matmul: str, a: Tensor, b: Tensor) -> Tensor:
        return product(_named(owner, matmul), module, matmul, a, b)

    found = quant_attentions(model).items()
    return patched("product", [(module, partial(bound, name, module)) for name, module in found])


def _named(owner: str, matmul: str) -> str:
    return f"{owner}.{matmul}".lstrip(".")
