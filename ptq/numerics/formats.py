"""The table of element formats. Recipes read it too, so torch is imported only when needed."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ptq.numerics.ggml_types import GGML_TYPES

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Format:
    """The values that one code can take."""

    name: str
    bits: int
    storage: str
    """The name of a torch dtype that holds each value exactly. Narrower weights are packed."""
    lowest: float
    largest: float
    mantissa_bits: int | None = None
    """None unless it is a float format."""
    smallest_step: float = 1.0
    """The gap between the codes around zero."""
    levels: tuple[float, ...] = ()
    """For 4 bits, the value of each of the 16 bit patterns. int4's follow from its range."""

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.storage)

    @property
    def is_native(self) -> bool:
        """Whether the storage dtype is exactly this format, so that a plain cast rounds to it."""
        return self.storage.removeprefix("float8_") == self.name

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None and not self.levels

    @property
    def is_table(self) -> bool:
        """Whether its values are only listed in `levels`, as NF4's are. That is for weights."""
        return self.mantissa_bits is None and bool(self.levels)

    @property
    def rising_levels(self) -> list[float]:
        """The distinct `levels`, from the lowest up."""
        return sorted(set(self.levels))

    @property
    def steps_per_octave(self) -> int:
        """How many codes a float format has from one power of two up to the next."""
        return 1 << (self.mantissa_bits or 0)

    @property
    def smallest_normal(self) -> float:
        """The smallest normal magnitude. Below it, the steps between codes stop getting finer."""
        return self.smallest_step * self.steps_per_octave


_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("e4m3fnuz", 8, "float8_e4m3fnuz", -240.0, 240.0, 3, 2.0**-10),
        Format("e4m3fn", 8, "float8_e4m3fn", -448.0, 448.0, 3, 2.0**-9),
        Format("e5m2", 8, "float8_e5m2", -57344.0, 57344.0, 2, 2.0**-16),
        Format("e5m2fnuz", 8, "float8_e5m2fnuz", -57344.0, 57344.0, 2, 2.0**-17),
        Format("int8", 8, "int8", -128.0, 127.0),
        Format("int4", 4, "int8", -8.0, 7.0),
        Format("e2m1", 4, "float8_e4m3fn", -6.0, 6.0, 1, 0.5, _E2M1),
        *(
            Format(t.name, t.bits, "int8", t.lowest * 1.0, t.largest * 1.0, levels=t.levels)
            for t in GGML_TYPES.values()
        ),
    )
}
NATIVE_FORMATS = {name: fmt for name, fmt in FORMATS.items() if fmt.is_native}
UNQUANTIZED = Format("none", 32, "float32", -math.inf, math.inf, 23, 2.0**-149)
"""For an input that stays in float. Every value is its own code, at a scale of 1."""
MOST_INT8_TERMS = 2**31 // 128**2 - 1
"""The most int8 products that can be summed with no risk of overflowing int32."""


def format_named(name: str) -> Format:
    return UNQUANTIZED if name == UNQUANTIZED.name else FORMATS[name]
