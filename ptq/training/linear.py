"""A linear layer with float master weights, whose three matmuls take 8-bit operands."""

import hashlib
from math import prod
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ptq import kernels
from ptq.execution.signature import dtype_named
from ptq.layers.base import autocasts, no_autocast
from ptq.layers.geometry import geometry_of
from ptq.recipe.settings import LayerSettings, Training
from ptq.training.ranks import Histories, backward_pass
from ptq.training.scaling import Scaler


class TrainLinear(nn.Module):
    """Stands in for `nn.Linear` and for Hugging Face's `Conv1D`, with the same Parameters."""

    def __init__(
        self, layer: Any, name: str, settings: LayerSettings, rules: Training, histories: Histories
    ) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        geometry, device = geometry_of(layer), layer.weight.device
        self.nf, self.nx = self.out_features, self.in_features = geometry.shape
        self.rules, self.histories, self._name = rules, histories, name
        self._transposed, self._original, self._draws = geometry.transposed, [layer], 0
        self._dtype = None if rules.dtype == "auto" else dtype_named(rules.dtype)
        self._delayed = rules.scaling == "delayed"
        self._stochastic = rules.gradients.rounding == "stochastic"
        self.input_scaler = Scaler(settings.inputs, rules, device)
        self.weight_scaler = Scaler(settings.weights, rules, device)
        self.gradient_scaler = Scaler(rules.gradients, rules, device)
        self._scalers = self.input_scaler, self.weight_scaler, self.gradient_scaler
        histories.scalers += self._scalers if self._delayed else ()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.T if self._transposed else self.weight
        if not input.numel() or input.shape[-1:] != weight.shape[1:]:
            return F.linear(input, weight, self.bias)  # nothing to round, or torch's own error
        if self.training and self._delayed:
            self._begin_step()
        dtype = torch.get_autocast_dtype(input.device.type) if autocasts(input) else input.dtype
        rows = input.reshape(prod(input.shape[:-1]), input.shape[-1])
        y = _Matmuls.apply(rows, weight, self.bias, self, self._dtype or dtype)
        return y.to(dtype).reshape(*input.shape[:-1], self.out_features)

    def float_layer(self) -> nn.Module:
        """The original float layer, holding the current weight and bias."""
        (layer,) = self._original
        layer.weight, layer.bias = self.weight, self.bias
        return layer

    def get_extra_state(self) -> Tensor:
        """Save the count of random draws, so that stochastic rounding resumes where it was."""
        return torch.tensor(self._draws)

    def set_extra_state(self, state: Tensor) -> None:
        self._draws = int(state)

    def extra_repr(self) -> str:
        formats = (scaler.scheme.format.name for scaler in self._scalers)
        return "{} -> {}, inputs={}, weights={}, gradients={}, scaling={}".format(
            self.in_features, self.out_features, *formats, self.rules.scaling
        )

    @torch.compiler.disable
    def _begin_step(self) -> None:
        if backward_pass() < 0:  # a forward inside a backward pass is checkpointing's repeat
            self.histories.begin_step()
            for scaler in self._scalers:
                scaler.begin_step()

    @torch.compiler.disable
    def _record(self, *maxima: Tensor) -> None:
        for scaler, amax in zip(self._scalers, maxima, strict=True):
            scaler.record(amax)
        self.histories.merge_after_backward()

    @torch.compiler.disable
    def _noise(self) -> torch.Generator:
        """A generator for stochastic rounding, seeded anew for each layer, rank and backward pass.

        So the only random state that a checkpoint needs is the count in `_draws`.
        """
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        key = hashlib.sha256(repr((self.rules.seed, self._name, rank, self._draws)).encode())
        self._draws += self.training
        return torch.Generator(self.weight.device).manual_seed(int.from_bytes(key.digest()[:7]))


class _Matmuls(torch.autograd.Function):
    """A linear layer's forward matmul and its two backward matmuls, on 8-bit operands.

    Gradients pass straight through rounding and clamping. The backward pass gets the saved codes
    and scales, and no float copy of the input or weight.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, layer: TrainLinear, dtype: torch.dtype
    ) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        (rows, x_t), x_max = layer.input_scaler.operands(x, (True, for_weight))
        (columns, w_t), w_max = layer.weight_scaler.operands(weight, (True, for_x))
        ctx.save_for_backward(*(x_t or (None, None)), *(w_t or (None, None)), x_max, w_max)
        ctx.layer, ctx.dtype = layer, dtype
        bias = None if bias is None else bias.detach().float()
        return _product(rows, layer.input_scaler, columns, layer.weight_scaler, dtype, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (for_x, for_weight, for_bias) = ctx.layer, ctx.needs_input_grad[:3]
        saved, scaler = ctx.saved_tensors, layer.gradient_scaler
        noise = layer._noise() if layer._stochastic else None
        (g, g_t), g_max = scaler.operands(gradient, (for_x, for_weight), noise)
        if layer.training and layer._delayed:
            layer._record(*saved[4:], g_max)
        x_t, w_t = kernels.Operand(*saved[:2]), kernels.Operand(*saved[2:4])
        wide = layer._dtype or torch.float32  # a sum over every token can overflow float16
        return (
            _product(g, scaler, w_t, layer.weight_scaler, ctx.dtype) if for_x else None,
            _product(g_t, scaler, x_t, layer.input_scaler, wide) if for_weight else None,
            gradient.sum(dim=0, dtype=torch.float32) if for_bias else None,
            None,
            None,
        )


def _product(
    a: Any, of_a: Scaler, b: Any, of_b: Scaler, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    formats = of_a.scheme.format.name, of_b.scheme.format.name
    kernel = kernels.kernel_for(a.codes.device, *formats, a.codes.shape[1], "")
    with no_autocast(a.codes):
        return kernels.linear(kernel, a, b, bias, dtype)
