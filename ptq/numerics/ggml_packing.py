"""The bytes of ggml's blocks. Every tensor here has one block in each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ptq.numerics.constants import constant
from ptq.numerics.ggml_types import BlockType, Plane

# How a block's `s`, followed by its `t`, are stored. Those of q4_k and q5_k have no such planes.
_INTEGER_PLANES = {
    "q2_k": (Plane(0, 4, 16),),
    "q3_k": (Plane(0, 4, 8), Plane(4, 2, 4)),
    "q6_k": (Plane(0, 8, 16),),
}


def pack(numbers: Tensor, planes: Sequence[Plane], lowest: int) -> Tensor:
    """Whole numbers from `lowest` up, as bytes."""
    if planes[0].bits == 8:
        return numbers.to(torch.int8).view(torch.uint8)
    unsigned, parts = (numbers - lowest).to(torch.uint8), []
    for first_bit, bits, stride in planes:
        fields = (unsigned >> first_bit & 2**bits - 1).unflatten(1, (-1, 8 // bits, stride))
        parts.append((fields << _shifts(bits, fields)).sum(dim=2, dtype=torch.uint8).flatten(1))
    return torch.cat(parts, dim=1)


def unpack(packed: Tensor, planes: Sequence[Plane], lowest: int) -> Tensor:
    """The inverse of `pack`, in int8."""
    if planes[0].bits == 8:
        return packed.view(torch.int8)
    per_bit, numbers = packed.shape[1] // sum(plane.bits for plane in planes), []
    parts = packed.split([per_bit * plane.bits for plane in planes], dim=1)
    for part, (first_bit, bits, stride) in zip(parts, planes, strict=True):
        fields = part.unflatten(1, (-1, 1, stride)) >> _shifts(bits, part) & 2**bits - 1
        numbers.append(fields.flatten(1) << first_bit)
    return sum(numbers[1:], numbers[0]).view(torch.int8) + lowest


def pack_integers(integers: Tensor, kind: BlockType) -> Tensor:
    """A block's `s`, followed by its `t` if it has those, as bytes."""
    assert kind.multiples is not None
    if planes := _INTEGER_PLANES.get(kind.name):
        return pack(integers, planes, kind.multiples[0])
    # Of the 8 groups, the first 4 have a byte for `s` and one for `t`. The top two bits of those
    # bytes belong to the last 4 groups, whose other bits follow as nibbles.
    first, last = integers.to(torch.uint8).unflatten(1, (2, 2, 4)).unbind(dim=2)
    nibbles = last[:, 0] & 15 | last[:, 1] << 4
    return torch.cat([(first | last >> 4 << 6).flatten(1), nibbles], dim=1)


def unpack_integers(packed: Tensor, kind: BlockType) -> Tensor:
    """The inverse of `pack_integers`."""
    assert kind.multiples is not None
    if planes := _INTEGER_PLANES.get(kind.name):
        return unpack(packed, planes, kind.multiples[0])
    own, nibbles = packed[:, :8].unflatten(1, (2, 4)), packed[:, 8:]
    last = torch.stack([nibbles & 15, nibbles >> 4], dim=1) | own >> 6 << 4
    return torch.cat([own & 63, last], dim=2).flatten(1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    """Where each field of so many bits starts in its byte, as a column."""
    return constant(list(range(0, 8, bits)), like, torch.uint8)[:, None]
