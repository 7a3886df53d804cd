"""How one of a layer's three operands is scaled and rounded while it trains.

A step is one backward pass, with the forward passes that led to it. Slot 0 of a delayed history
collects the running step's largest magnitude, and scales come from the slots after it. So every
use of a layer in a step has one scale, whether the layer is shared or its forward is repeated.
Nothing here reads a value back from the device.
"""

import torch
from torch import Tensor

from ptq import kernels
from ptq.layers.base import FixedDtypeBuffers
from ptq.layers.records import scheme_of
from ptq.numerics.codes import encode, round_stochastically
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import Scheme
from ptq.recipe.settings import GradientSpec, InputSpec, Training, WeightSpec

_FNUZ = {"e4m3fn": "e4m3fnuz", "e5m2": "e5m2fnuz"}


class Scaler(FixedDtypeBuffers):
    """Scales and rounds one operand of a layer: its input, its weight or its output's gradient."""

    scale: Tensor
    """The latest per-tensor scale, or 0 before the first. Per-row scaling leaves it at 0."""
    amax_history: Tensor | None

    def __init__(
        self, spec: WeightSpec | InputSpec | GradientSpec, rules: Training, device: torch.device
    ) -> None:
        super().__init__()
        self.most_recent, self._scheme = rules.amax == "most_recent", scheme_of(spec)
        self._fnuz = self._scheme._replace(format=FORMATS[_FNUZ.get(spec.format, spec.format)])
        state = torch.zeros(rules.history + 1, dtype=torch.float32, device=device)
        self.register_buffer("scale", state[0].clone())
        self.register_buffer("amax_history", state if rules.scaling == "delayed" else None)

    @property
    def scheme(self) -> Scheme:
        """The recipe's scheme, with its format's FNUZ variant on a device that reads only FNUZ."""
        return self._fnuz if kernels.reads_only_fnuz(self.scale.device) else self._scheme

    def operands(
        self, matrix: Tensor, wanted: tuple[bool, bool], noise: torch.Generator | None = None
    ) -> tuple[list[kernels.Operand | None], Tensor]:
        """Quantize the matrix and its transpose, and return them with the largest magnitude.

        `wanted` says which of the two are needed. The other is None.
        """
        values = matrix.detach().float()
        sizes = values.abs()
        peaks = sizes.amax(dim=1), sizes.amax(dim=0)
        values, amax = values.nan_to_num(0, 0, 0), peaks[0].max()
        if self.scheme.block_rows is None:
            scale = self._tensor_scale(amax, peaks[0].nan_to_num(0, 0).max())
            codes = self._encoded(values / scale, noise)
            pairs = [(codes, scale), (codes.T, scale)]
        else:  # a scale cannot vary along the axis that a product sums over
            scales = [self.scheme.scale_for(each.nan_to_num(0, 0)) for each in peaks]
            pairs = [
                (self._encoded(side / scale[:, None], noise) if needed else side, scale)
                for side, scale, needed in zip((values, values.T), scales, wanted, strict=True)
            ]
        # Clamping would hide an overflow from a loss scaler. So `0 * peak` makes the scale NaN for
        # a row that holds infinity or NaN.
        return [
            kernels.Operand(codes, scale + 0 * peak) if needed else None
            for (codes, scale), peak, needed in zip(pairs, peaks, wanted, strict=True)
        ], amax

    def record(self, amax: Tensor) -> None:
        if self.amax_history is not None:
            self.amax_history[0] = self.amax_history[0].maximum(amax.nan_to_num(0, 0))

    def begin_step(self) -> None:
        if self.amax_history is not None:
            self.amax_history.copy_(_advanced(self.amax_history))

    def _tensor_scale(self, amax: Tensor, finite: Tensor) -> Tensor:
        """The per-tensor scale: from the history if scaling is delayed, and otherwise from `amax`.

        If that maximum is zero or not finite, the previous scale is kept. With no previous scale,
        `finite`, the largest magnitude in the finite rows, sets it.
        """
        if (history := self.amax_history) is not None:
            past = (history if self.training else _advanced(history))[1:]
            earlier = past[0] if self.most_recent else past.max()
            amax = earlier.where(earlier > 0, amax)  # with no history yet, use this step's own
        usable = (amax > 0) & amax.isfinite()
        kept = self.scheme.scale_for(amax).where(usable, self.scale)
        if self.training:
            self.scale.copy_(kept)
        return kept.where(kept > 0, self.scheme.scale_for(finite))

    def _encoded(self, values: Tensor, noise: torch.Generator | None) -> Tensor:
        fmt = self.scheme.format
        return encode(values if noise is None else round_stochastically(values, fmt, noise), fmt)


def _advanced(history: Tensor) -> Tensor:
    """Shift the history by one step, so that slot 0 is empty for the next.

    A step whose maximum was zero or not finite leaves no entry.
    """
    return torch.cat([history.new_zeros(1), history[:-1]]).where(history[0] > 0, history)
