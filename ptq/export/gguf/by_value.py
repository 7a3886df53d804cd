"""Placing the tensors of any architecture, by finding a file's values among the model's.

llama.cpp's converter renames tensors, permutes and splits their rows, and stacks experts. None of
that changes a row. So a hash of each row tells where it came from, and if all are found, the file
is of this very model. Values are compared in float16, as a template has them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError, listing
from ptq.export.gguf.files import decoded, shape_of
from ptq.export.gguf.weights import Placement, Source, Weight
from ptq.progress import bar

# What the converter does to some small tensors: Gemma's norms hold 1 + w, and Mamba's A is -exp.
_CONVERSIONS = (lambda w: w, lambda w: w + 1, lambda w: -w.exp())
_MOST_CONVERTED = 2**20  # values in such a tensor
_SIDES = ("left", "right")
_DERIVED = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")  # from the config


def placed_by_value(
    tensors: Sequence[Any], weights: Mapping[str, Weight], quantized: Sequence[str]
) -> Placement:
    """Where the file has the rows of the `quantized` ones of `weights`.

    Raises, with the reason, unless it has them all, and all its other tensors are the model's too.
    """
    index = _RowIndex({name: _row_hashes(weights[name].values()) for name in quantized})
    placement, others = {}, []
    # In the model's order, so that of two equal layers each gets its own.
    for tensor in bar("Finding the rows", sorted(tensors, key=lambda each: _number_in(each.name))):
        shape = shape_of(tensor)
        matrices = _row_hashes(decoded(tensor)).reshape(-1, shape[-2]) if shape[1:] else ()
        sources = [source for rows in matrices if (source := index.source_of(rows))]
        if sources and len(sources) == len(matrices):
            placement[tensor.name] = sources
        elif not _DERIVED.fullmatch(tensor.name):
            others.append(tensor)
    found = {source.name for sources in placement.values() for source in sources}
    if missing := [name for name in quantized if name not in found]:
        hint = ". If its converter rearranges or drops them, `exclude` them" * bool(found)
        raise PtqError(f"it does not hold the values of {listing(missing, 3)}{hint}")
    blocks = [_number_in(s[0].name) for name, s in placement.items() if name.startswith("blk.")]
    if blocks != sorted(blocks):
        raise PtqError("it has the blocks in another order")
    _require_same_floats(others, {n: w for n, w in weights.items() if n not in found})
    return placement


class _RowIndex:
    """Every row of some matrices, by its hash."""

    def __init__(self, hashes: Mapping[str, Tensor]) -> None:
        self.hashes, self.names, self.uses = hashes, list(hashes), Counter[str]()
        self.sorted, order = torch.cat(list(hashes.values())).sort(stable=True)
        owners = torch.arange(len(hashes)).repeat_interleave(
            torch.tensor([*map(len, hashes.values())])
        )
        self.owners = owners[order]

    def source_of(self, wanted: Tensor) -> Source | None:
        """The matrix that has all these rows. Of several, the first that is used least so far."""
        start, stop = (int(torch.searchsorted(self.sorted, wanted[0], side=s)) for s in _SIDES)
        names = [self.names[owner] for owner in self.owners[start:stop].unique().tolist()]
        for name in sorted(names, key=lambda name: self.uses[name] // len(self.hashes[name])):
            if (rows := _places(wanted, self.hashes[name])) is not None:
                self.uses[name] += len(rows)
                return Source(name, rows)
        return None


def _places(wanted: Tensor, held: Tensor) -> Tensor | None:
    """Where each hash is in `held`. The second of two equal rows gets the second place."""
    (wanted, back), (held, order) = wanted.sort(stable=True), held.sort(stable=True)
    start, stop = (torch.searchsorted(held, wanted, side=side) for side in _SIDES)
    if (start == stop).any():
        return None
    repeats = torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
    return order[(start + repeats).minimum(stop - 1)][back.argsort()]


def _require_same_floats(tensors: Sequence[Any], weights: Mapping[str, Weight]) -> None:
    """Each tensor has to hold the values of one of the model's, in any order.

    The converter also cuts some up. So what is left over has to add up to the same on both sides.
    The model may have more than the file, such as a tower for pictures, if nothing else is left.
    """
    digests: dict[int, list[str]] = {}
    plain = {name: _digest(weight.values()) for name, weight in weights.items()}
    for name, weight in weights.items():
        small = _CONVERSIONS[1:] if prod(weight.shape) <= _MOST_CONVERTED else ()
        for digest in (plain[name], *(_digest(map(each, weight.values())) for each in small)):
            digests.setdefault(digest, []).append(name)
    theirs = {tensor.name: _digest(decoded(tensor)) for tensor in tensors}
    matched = {name for digest in theirs.values() for name in digests.get(digest, ())}
    left = {name: digest for name, digest in theirs.items() if digest not in digests}
    ours = (digest for name, digest in plain.items() if name not in matched)
    if left and (sum(left.values()) - sum(ours)) % 2**64:
        raise PtqError(f"the model does not have the values of its {listing(list(left), 3)}")


def _number_in(name: str) -> int:
    """The number of the block that a tensor belongs to, or -1."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else -1


def _row_hashes(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([(part * _random(part.shape[1], 1)).sum(dim=1) for part in _keys(parts)])


def _digest(parts: Iterable[Tensor]) -> int:
    """A hash of the values that does not depend on their order. Those of two parts add up."""
    return sum(int(part.sum()) for part in _keys(parts)) % 2**64


def _keys(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """A random 64-bit number for each value, as [rows, values]. Sums of them wrap around."""
    for part in parts:
        bits = (part.half() + 0).view(torch.int16).int() & 0xFFFF  # adding 0 turns -0 into 0
        yield _random(2**16, 0).index_select(0, bits.flatten()).reshape(len(part), -1)


@cache
def _random(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator) | 1
