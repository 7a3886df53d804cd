"""The block types of ggml, the library under llama.cpp. Recipes read this, so it has no torch.

A row of weights is cut into blocks, and a block into groups. Each weight is

    d·s·code + m        in the types with blocks of 32, where s is 1
    d·s·code - m·t      in those with blocks of 256

`d` and `m` are float16, one for each block. `s` and `t` are small integers, one for each group.
A type with signed codes has no `m` and `t`, and its `d` may be negative.
"""

from typing import NamedTuple


class Plane(NamedTuple):
    """Some bits of each of a block's numbers, as a run of bytes.

    Each byte holds those bits of several numbers, from its lowest bit up. The numbers in one byte
    are `stride` apart.
    """

    first_bit: int
    bits: int
    stride: int


class BlockType(NamedTuple):
    name: str
    lowest: int
    largest: int
    planes: tuple[Plane, ...]
    """How the codes are stored, each counted from `lowest`. Those of 8 bits are plain int8."""
    noise: float
    """The relative squared error of rounding normally distributed weights."""
    block: int = 32
    group: int = 32
    multiples: tuple[int, int] | None = None
    """The lowest and the largest `s`, if the type has one. A `t` has the same range."""
    order: tuple[str, ...] = ("floats", "integers", "codes")
    """Of a block's parts in a file. The floats are `d` and `m`, and the integers `s` and `t`."""
    narrower: str | None = None
    """The type that takes its place in a row that its blocks do not divide."""
    levels: tuple[int, ...] = ()
    """The value of each code, if they are not evenly spaced."""

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def has_offset(self) -> bool:
        return self.lowest == 0

    @property
    def part_bytes(self) -> dict[str, int]:
        """The size of each part of a block."""
        low, high = self.multiples or (0, 0)
        integer_bits = (high - low).bit_length() * self.block // self.group
        return {
            "floats": 2 * (1 + self.has_offset),
            "integers": integer_bits // 8 * (1 + self.has_offset),
            "codes": self.bits * self.block // 8,
        }

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(self.part_bytes.values()) / self.block

    def for_width(self, width: int) -> "BlockType | None":
        """This type or its narrower one, whichever divides a row. None if neither does."""
        if width % self.block == 0:
            return self
        return GGML_TYPES[self.narrower].for_width(width) if self.narrower else None


_NIBBLES, _FIVE_BITS = (Plane(0, 4, 16),), (Plane(4, 1, 1), Plane(0, 4, 16))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_CODES_FIRST, _INTEGERS_FIRST = ("codes", "integers", "floats"), ("integers", "codes", "floats")
_Q2, _Q3 = (Plane(0, 2, 32),), (Plane(2, 1, 32), Plane(0, 2, 32))
_Q4, _Q5 = (Plane(0, 4, 32),), (Plane(4, 1, 32), Plane(0, 4, 32))
_Q6 = (Plane(0, 4, 64), Plane(4, 2, 32))

GGML_TYPES = {  # from the smallest to the largest
    each.name: each
    for each in (
        BlockType("q2_k", 0, 3, _Q2, 6.8e-2, 256, 16, (0, 15), _INTEGERS_FIRST, "iq4_nl"),
        BlockType("q3_k", -4, 3, _Q3, 2.1e-2, 256, 16, (-32, 31), _CODES_FIRST, "iq4_nl"),
        BlockType("q4_k", 0, 15, _Q4, 4.9e-3, 256, 32, (0, 63), narrower="q5_0"),
        BlockType("iq4_nl", -127, 113, _NIBBLES, 5.5e-3, levels=_IQ4),
        BlockType("q4_0", -8, 7, _NIBBLES, 6.6e-3),
        BlockType("q4_1", 0, 15, _NIBBLES, 4.9e-3),
        BlockType("q5_k", 0, 31, _Q5, 1.2e-3, 256, 32, (0, 63), narrower="q5_1"),
        BlockType("q5_0", -16, 15, _FIVE_BITS, 1.6e-3),
        BlockType("q5_1", 0, 31, _FIVE_BITS, 1.2e-3),
        BlockType("q6_k", -32, 31, _Q6, 3e-4, 256, 16, (-128, 127), _CODES_FIRST, "q8_0"),
        # llama.cpp never writes -128 here, and a kernel that moves signs about may overflow on it.
        BlockType("q8_0", -127, 127, (Plane(0, 8, 32),), 2.5e-5),
    )
}
