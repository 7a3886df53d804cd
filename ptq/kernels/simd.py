"""The innermost steps of the CPU kernels, as LLVM IR that numba inlines.

numba widens every integer to 64 bits, so that a SIMD register would hold few of them.
The IR names no instruction set, so LLVM picks this processor's: the int8 dot product becomes
`vpmaddwd` on AVX2, and `vpdpwssd` with VNNI.

Each dot product returns a tuple, with a sum for each of a constant number of input rows. It takes
that number; the rows' address and stride, laid out as `loops.py` does it; the address of one row of
weights; and that row's size in bytes, which is at least `STEP`.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import cycle, pairwise
from typing import Any

import numba
import numba.extending
from llvmlite import ir
from numba.core import cgutils

intrinsic: Any = numba.extending.intrinsic  # a caller leaves out the first argument
literal_intrinsic: Any = intrinsic(prefer_literal=True)  # it sees the values of constants

STEP = 32
"""The bytes of weights that a dot product takes at once."""
_AHEAD = 1024  # bytes. The processor's own prefetching stops at the end of each page

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_F32, _ADDRESS = ir.FloatType(), numba.int64
_CODES, _HALF_STEP = ir.VectorType(_I8, STEP), ir.VectorType(_F32, STEP // 2)
_FUSED = ("contract",)  # a multiplication and an addition may become one instruction


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to values of a NumPy type."""
    kind = numba.types.CPointer(dtype.instance_type)

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], context.get_value_type(kind))

    return kind(_ADDRESS, dtype), build


@intrinsic
def fp8_value(_: Any, code: Any, shift: Any, mask: Any) -> Any:
    """An FP8 code read as a float16: from the top byte, moved down by `shift`, and masked."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return _from_fp8(builder, builder.shl(builder.zext(given[0], _I16), _I16(8)), *given[1:])

    return numba.float32(numba.int8, numba.int16, numba.int16), build


@intrinsic
def nearest_level(_: Any, value: Any, levels: Any) -> Any:
    """The nearest of a tuple of rising levels. A loop over a tuple would not be vectorized."""

    def build(context: Any, b: Any, _: Any, given: Any) -> Any:
        own = [b.fptrunc(each, _F32) for each in cgutils.unpack_tuple(b, given[1])]
        nearest = own[0]
        for below, above in pairwise(own):
            middle = b.fmul(b.fadd(below, above), _F32(0.5))
            nearest = b.select(b.fcmp_unordered(">", given[0], middle), above, nearest)
        return nearest

    return numba.float32(numba.float32, levels), build


@intrinsic
def decode_int4(_: Any, weights: Any, zero: Any, scale: Any, out: Any) -> Any:
    """Store `(nibble - zero) * scale` for `STEP` packed weights."""
    pairs, reals = ir.VectorType(_I8, STEP // 2), ir.VectorType(_F32, STEP)
    order = ir.VectorType(_I32, STEP)([i // 2 + i % 2 * STEP // 2 for i in range(STEP)])

    def build(context: Any, b: Any, _: Any, given: Any) -> None:
        packed = _load(b, given[0], _I64(0), pairs)
        low = b.and_(packed, pairs([15] * pairs.count))
        high = b.lshr(packed, pairs([4] * pairs.count))
        nibbles = b.uitofp(b.shuffle_vector(low, high, order), reals)
        values = b.fmul(b.fsub(nibbles, _repeated(b, given[1], STEP)), _repeated(b, given[2], STEP))
        b.store(values, b.inttoptr(given[3], reals.as_pointer()), align=1)

    return numba.void(_ADDRESS, numba.float32, numba.float32, _ADDRESS), build


@literal_intrinsic
def dot_int8(_: Any, rows: Any, inputs: Any, weights: Any, size: Any) -> Any:
    """int16 inputs times int8 weights, summed in integers."""
    wide = ir.VectorType(_I32, STEP)

    def step(b: Any, _: Any, index: Any, codes: Any, row: Any) -> list[Any]:
        x = _load(b, row, index, ir.VectorType(_I16, STEP))
        products = b.mul(b.sext(x, wide), b.sext(codes, wide))
        return [b.add(*(_lanes(b, products, range(odd, STEP, 2)) for odd in (0, 1)))]

    return _dot(rows, (), ir.VectorType(_I32, STEP // 2), step)


@literal_intrinsic
def dot_float_int8(_: Any, rows: Any, inputs: Any, weights: Any, size: Any) -> Any:
    """float32 inputs times int8 weights."""

    def step(b: Any, _: Any, index: Any, codes: Any, row: Any) -> list[Any]:
        halves = (_lanes(b, codes, range(start, start + STEP // 2)) for start in (0, STEP // 2))
        return _times_halves(b, row, index, [b.sitofp(half, _HALF_STEP) for half in halves])

    return _dot(rows, (), _HALF_STEP, step)


@literal_intrinsic
def dot_fp8(_: Any, rows: Any, inputs: Any, weights: Any, size: Any, shift: Any, mask: Any) -> Any:
    """float32 inputs times the `fp8_value` of the weights. A step takes the even ones first."""
    words = ir.VectorType(_I16, STEP // 2)

    def step(b: Any, given: Any, index: Any, codes: Any, row: Any) -> list[Any]:
        shifts, masks = (_repeated(b, each, words.count) for each in given)
        pairs = b.bitcast(codes, words)
        on_top = b.shl(pairs, words([8] * words.count)), pairs
        return _times_halves(b, row, index, [_from_fp8(b, each, shifts, masks) for each in on_top])

    return _dot(rows, (numba.int16, numba.int16), _HALF_STEP, step)


@literal_intrinsic
def dot_int4(
    _: Any, rows: Any, inputs: Any, weights: Any, size: Any, scales: Any, group_bits: Any
) -> Any:
    """float32 inputs times packed int4 weights, each `2**group_bits` of which have a scale.

    A step has 8 words of 8 weights, and moves one weight of each to the word's top at a time. So
    the sums are `2**28` times too large.
    """
    words, reals = ir.VectorType(_I32, 8), ir.VectorType(_F32, 8)

    def step(b: Any, given: Any, index: Any, codes: Any, row: Any) -> list[Any]:
        def scale_at(column: Any) -> Any:
            return _repeated(b, _load(b, given[0], b.lshr(column, given[1]), _F32), 8)

        signed = b.xor(b.bitcast(codes, words), words([-0x77777778] * 8))  # each nibble less 8
        sums: list[Any] = []
        for place in range(8):
            x = _load(b, row, b.add(b.mul(index, _I64(8)), _I64(place)), reals)
            top = b.and_(b.shl(signed, words([28 - 4 * place] * 8)), words([-(2**28)] * 8))
            term = b.fmul(x, b.sitofp(top, reals), flags=_FUSED)
            sums.append(term if place < 2 else b.fadd(sums[-2], term, flags=_FUSED))
        first = b.mul(index, _I64(2 * STEP))
        halves = scale_at(first), scale_at(b.add(first, _I64(STEP)))
        scale = b.shuffle_vector(*halves, words([0, 1, 2, 3, 12, 13, 14, 15]))
        return [b.fmul(b.fadd(*sums[-2:]), scale, flags=_FUSED)]

    return _dot(rows, (_ADDRESS, numba.int64), reals, step)


def _times_halves(b: Any, row: Any, index: Any, halves: list[Any]) -> list[Any]:
    first = b.mul(index, _I64(2))
    inputs = (_load(b, row, b.add(first, _I64(half)), _HALF_STEP) for half in (0, 1))
    return [b.fmul(x, half, flags=_FUSED) for x, half in zip(inputs, halves, strict=True)]


def _dot(rows: Any, more: tuple[Any, ...], kind: Any, step: Callable[..., list[Any]]) -> Any:
    """The signature and the code of a dot product whose further arguments have the types `more`.

    For each input row, it sums all lanes of the terms, of type `kind`, that `step` gives along the
    weights. LLVM sees that the rows' steps decode the same weights, and does that once. If the
    size is no multiple of `STEP`, the last step overlaps the one before.
    """
    count = rows.literal_value
    result = numba.types.UniTuple(numba.float32, count)
    # An addition waits for the one before it, so a single row keeps two sums.
    chains = 2 if count == 1 else 1

    def build(context: Any, b: Any, _: Any, given: Any) -> Any:
        _, inputs, weights, size, *further = given
        first, stride = cgutils.unpack_tuple(b, inputs)
        add = b.add if kind.element == _I32 else partial(b.fadd, flags=_FUSED)
        totals = [
            [cgutils.alloca_once_value(b, kind(None)) for _ in range(chains)] for _ in range(count)
        ]

        def take(index: Any, start: Any) -> None:
            codes = _load(b, b.add(weights, start), _I64(0), _CODES)
            for number, own in enumerate(totals):
                row = b.add(first, b.mul(stride, _I64(number)))
                for total, term in zip(cycle(own), step(b, further, index, codes, row)):
                    b.store(add(b.load(total), term), total)

        def summed(own: list[Any]) -> Any:
            lanes = reduce(add, map(b.load, own))
            while (half := lanes.type.count // 2) > 0:
                lanes = add(_lanes(b, lanes, range(half)), _lanes(b, lanes, range(half, 2 * half)))
            total = b.extract_element(lanes, _I32(0))
            return b.sitofp(total, _F32) if kind.element == _I32 else total

        with cgutils.for_range(b, whole := b.udiv(size, _I64(STEP))) as loop:
            start = b.mul(loop.index, _I64(STEP))
            _prefetch(b, b.add(weights, b.add(start, _I64(_AHEAD))))
            take(loop.index, start)
        with b.if_then(b.icmp_unsigned("!=", b.urem(size, _I64(STEP)), _I64(0))):
            take(whole, b.sub(size, _I64(STEP)))
        return context.make_tuple(b, result, [summed(own) for own in totals])

    return result(rows, numba.types.UniTuple(_ADDRESS, 2), _ADDRESS, numba.int64, *more), build


def _from_fp8(b: Any, words: Any, shift: Any, mask: Any) -> Any:
    """The values of the codes in the top bytes of 16-bit words."""

    def like(element: Any) -> Any:
        is_vector = isinstance(words.type, ir.VectorType)
        return ir.VectorType(element, words.type.count) if is_vector else element

    return b.fpext(b.bitcast(b.and_(b.ashr(words, shift), mask), like(ir.HalfType())), like(_F32))


def _load(b: Any, address: Any, index: Any, kind: Any) -> Any:
    return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [index]), align=1)


def _lanes(b: Any, vector: Any, chosen: Any) -> Any:
    return b.shuffle_vector(vector, vector, ir.VectorType(_I32, len(chosen))(list(chosen)))


def _repeated(b: Any, value: Any, count: int) -> Any:
    first = b.insert_element(ir.VectorType(value.type, count)(None), value, _I32(0))
    return _lanes(b, first, [0] * count)


def _prefetch(b: Any, address: Any) -> None:
    """A hint, which is harmless at any address."""
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    hint = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(hint, [b.inttoptr(address, _I8.as_pointer()), _I32(0), _I32(3), _I32(1)])
