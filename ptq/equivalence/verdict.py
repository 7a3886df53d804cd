"""The result of verification, and the distance that the checks measure."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ptq.errors import listing

_TINY = 1e-20  # in a smaller sum, squares that underflow float32 could matter


@dataclass(frozen=True)
class Record:
    """One check of one layer, or of one model output, at its worst over all batches and calls."""

    name: str
    check: str
    error: float
    tolerance: float
    detail: str = ""
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", self.error <= self.tolerance)  # so NaN fails

    def __str__(self) -> str:
        measured = f"error {self.error:.2g}, tolerance {self.tolerance:.2g}"
        text = measured if math.isfinite(self.error) else ""
        return f"{self.name} ({self.check}: {'; '.join(filter(None, (self.detail, text)))})"


@dataclass(frozen=True)
class Skip:
    """Checks of one kind that did not run."""

    check: str
    reason: str
    count: int = 1

    def __str__(self) -> str:
        return f"{self.count} {self.check}: {self.reason}"


@dataclass(frozen=True)
class Work:
    """The multiply-adds of one call of a graph, in its matmuls and convolutions."""

    sizes: dict[str, int]
    """Of the dynamic axes."""
    multiply_adds: dict[str, int]
    """By where they run: `fp8` or `int8` for those matrix instructions, or else a description."""


@dataclass(frozen=True)
class Compilation:
    """What IREE's assembly for a GPU holds. Equal kernels are merged, so layers may share one."""

    gpu: str
    kernels: int
    fp8_kernels: int
    """How many of the kernels use FP8 matrix instructions."""
    int8_kernels: int
    layers: int
    missed: dict[str, str]
    """Each quantized layer or matmul that does not reach such instructions, with the reason."""
    attention: tuple[str, ...]
    """The quantized matmuls of attention."""
    dtype: str
    """Of what lies around the layers."""
    past_dtype: str | None
    work: dict[str, Work]
    """For a `prompt` and a `step`, if the graph takes both. Otherwise for one `call`."""


@dataclass(frozen=True)
class Verdict:
    """`ok` is true if every record in `layers` is."""

    layers: tuple[Record, ...]
    iree: Compilation | None = None
    """None unless the graph is for IREE, and IREE has compiled it."""
    skipped: tuple[Skip, ...] = ()

    def __add__(self, other: "Verdict") -> "Verdict":
        skipped = tuple(dict.fromkeys(self.skipped + other.skipped))
        return Verdict(self.layers + other.layers, self.iree or other.iree, skipped)

    @property
    def ok(self) -> bool:
        return all(record.ok for record in self.layers)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        failed = [str(record) for record in self.layers if not record.ok]
        if not failed and self.skipped:
            count, reasons = sum(skip.count for skip in self.skipped), list(map(str, self.skipped))
            why = listing(reasons, 3, "; ")
            return f"{len(self.layers)} checks passed, and {count} were skipped ({why})"
        if not failed:
            return f"all {len(self.layers)} checks passed"
        return f"{len(failed)} of {len(self.layers)} checks failed: {listing(failed, 3)}"

    __repr__ = __str__


class Findings:
    """Keeps the worst record for each name and check."""

    def __init__(self) -> None:
        self._worst: dict[tuple[str, str], Record] = {}
        self._skipped: Counter[tuple[str, str]] = Counter()
        self.iree: Compilation | None = None

    def add(self, name: str, check: str, error: float, tolerance: float, detail: str = "") -> None:
        error = math.inf if math.isnan(error) else error
        new, old = Record(name, check, error, tolerance, detail), self._worst.get((name, check))
        if old is None or _severity(new) > _severity(old):
            self._worst[name, check] = new

    def fail(self, name: str, check: str, detail: str) -> None:
        self.add(name, check, math.inf, 0.0, detail)

    def skip(self, check: str, reason: str, count: int = 1) -> None:
        """Note that `count` checks of this kind did not run."""
        self._skipped[check, reason] += count

    def verdict(self) -> Verdict:
        skipped = tuple(Skip(*key, count) for key, count in self._skipped.items() if count)
        return Verdict(tuple(self._worst.values()), self.iree, skipped)


def _severity(record: Record) -> tuple[bool, float]:
    return not record.ok, record.error / (record.tolerance or 1)


def relative_l2(found: Tensor, expected: Tensor) -> float:
    """‖found - expected‖ / ‖expected‖. An infinity has to be matched exactly, and NaN never is."""
    if found.shape != expected.shape:
        return math.inf
    difference, size = 0.0, 0.0
    pieces = (t.flatten().split(2**20) for t in (found.to(expected.device), expected))
    for a, b in zip(*pieces, strict=True):  # in pieces, as logits in float64 can be gigabytes
        squares = _sums_of_squares(a, b)
        difference, size = difference + squares[0], size + squares[1]
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


def _sums_of_squares(a: Tensor, b: Tensor) -> tuple[float, float]:
    """Of `a - b` and of `b`. In float32, which is much faster, unless they leave its range."""
    if a.dtype == b.dtype == torch.float32:
        gap = a - b
        difference, size = gap.dot(gap).item(), b.dot(b).item()
        if _TINY < size < math.inf and (_TINY < difference < math.inf or torch.equal(a, b)):
            return difference, size
    a, b = a.double(), b.double()
    gap = torch.where(a == b, 0, a - b)
    return gap.square().sum().item(), b.nan_to_num(0, 0, 0).square().sum().item()
