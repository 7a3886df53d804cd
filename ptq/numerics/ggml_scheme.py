"""The scheme of ggml's block types. A weight takes exactly the bytes that it has in a GGUF file.

Its codes are [rows, bytes]. Its stored scales are [rows, blocks, bytes], with each block's floats
and then its integers. So a row can be looked up or moved without unpacking it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ptq.numerics import ggml_packing
from ptq.numerics.codes import nearest_level, round_
from ptq.numerics.constants import constant
from ptq.numerics.formats import FORMATS
from ptq.numerics.ggml_search import block_scales
from ptq.numerics.ggml_types import GGML_TYPES, BlockType
from ptq.numerics.schemes import Scales, Scheme

_WEIGHTS_AT_ONCE = 2**20


class GgmlScheme(Scheme):
    __slots__ = ()

    @classmethod
    def named(cls, name: str) -> "GgmlScheme":
        return cls(FORMATS[name], 1, GGML_TYPES[name].group)

    @property
    def kind(self) -> BlockType:
        return GGML_TYPES[self.format.name]

    def fit(
        self,
        weight: Tensor,
        method: str = "max",
        *,
        power: Tensor | None = None,
        errors: Callable[..., Tensor] | None = None,
        **settled_by_the_type: Any,
    ) -> Scales:
        counts = weight.new_ones(())
        if method == "weighted" and power is not None:
            counts = power / power.max().clamp(min=1e-30)
        step, parts = max(1, _WEIGHTS_AT_ONCE // weight[0].numel()), []
        for rows, own in zip(weight.split(step), counts.expand_as(weight).split(step), strict=True):
            parts.append(self._stored_scales(rows, None if method == "max" else own, errors))
        return self.read_scales(torch.cat(parts))

    def _stored_scales(
        self, rows: Tensor, counts: Tensor | None, errors: Callable[..., Tensor] | None
    ) -> Tensor:
        kind, measure = self.kind, errors or Scheme.rounding_errors
        by_group = None if counts is None else counts.reshape(-1, kind.group)

        def lost(weights: Tensor, steps: Tensor) -> Tensor:
            assert by_group is not None
            return measure(self, weights, by_group, steps, None)

        groups = rows.reshape(-1, kind.group).contiguous()
        floats, integers = block_scales(groups, kind, None if counts is None else lost)
        stored = floats.half().view(torch.uint8)
        if kind.multiples:
            stored = torch.cat([stored, ggml_packing.pack_integers(integers, kind)], dim=1)
        return stored.unflatten(0, (len(rows), -1))

    def read_scales(
        self, stored: Tensor, zero_point: Tensor | None = None, global_scale: Tensor | None = None
    ) -> Scales:
        kind, blocks = self.kind, stored.flatten(0, 1)
        size = kind.part_bytes["floats"]
        values = blocks[:, :size].flatten().clone().view(torch.float16).float()
        values = values.reshape(len(blocks), size // 2, 1)
        if kind.multiples:
            integers = ggml_packing.unpack_integers(blocks[:, size:], kind)
            values = values * integers.unflatten(1, (size // 2, -1))
        scale, *offset = (each.reshape(len(stored), -1) for each in values.unbind(dim=1))
        signed = [-each if kind.multiples else each for each in offset]
        return Scales(scale, None, None, next(iter(signed), None), stored)

    def pack(self, codes: Tensor) -> Tensor:
        kind, fmt, blocks = self.kind, self.format, codes.reshape(-1, self.kind.block)
        numbers = nearest_level(blocks, fmt) if kind.levels else round_(blocks.clone(), fmt)
        packed = ggml_packing.pack(numbers, kind.planes, 0 if kind.levels else kind.lowest)
        return packed.reshape(len(codes), -1)

    def unpack(self, stored: Tensor, shape: Sequence[int]) -> Tensor:
        kind, blocks = self.kind, stored.reshape(-1, self.kind.part_bytes["codes"])
        codes = ggml_packing.unpack(blocks, kind.planes, 0 if kind.levels else kind.lowest)
        if kind.levels:
            codes = constant(kind.levels, codes, torch.int8).index_select(0, codes.flatten().int())
        return codes.reshape(tuple(shape))

    def storage(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        sizes, blocks = self.kind.part_bytes, prod(shape[1:]) // self.kind.block
        return super().storage(shape) | {
            "codes": ((shape[0], blocks * sizes["codes"]), torch.uint8),
            "scale": ((shape[0], blocks, sizes["floats"] + sizes["integers"]), torch.uint8),
        }

    def file_rows(self, codes: Tensor, stored_scale: Tensor) -> Tensor:
        """A weight's stored codes and scales as the [rows, bytes] of a GGUF file."""
        size = self.kind.part_bytes["floats"]
        parts = {
            "floats": stored_scale[..., :size],
            "integers": stored_scale[..., size:],
            "codes": codes.unflatten(1, (stored_scale.shape[1], -1)),
        }
        return torch.cat([parts[name] for name in self.kind.order], dim=2).flatten(1)
