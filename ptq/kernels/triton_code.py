"""The Triton kernels. `triton_calls.py` launches them.

Codes are passed as bytes, with their format's name. Rounding to a format is done in integer
arithmetic, which is the same on every GPU and in Triton's interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def encode(
    x: tl.tensor,
    shift: tl.tensor,
    mul: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    positions: tl.tensor,
    DYNAMIC: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    HEADROOM: tl.constexpr,
    LOWEST: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    SMALLEST_STEP: tl.constexpr,
    NAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`encode(((x - shift) * mul) / scale)`. A row is a token, or an image's channels in turn.

    With a static scale, a program takes one block of a row. With `DYNAMIC` it takes a whole row,
    and stores the scale that `Scheme.scale_for` gives it.
    """
    row = tl.program_id(0).to(tl.int64)
    x, out = x + row * width, out + row * width
    if DYNAMIC:
        sizes = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            size = tl.abs(
                _transformed(x, shift, mul, start + tl.arange(0, BLOCK), width, positions)
            )
            sizes = tl.where((size > sizes) | (size != size), size, sizes)
        scale = tl.maximum(tl.div_rn(tl.max(sizes), LARGEST), 2.0**-63)
        if POWER_OF_TWO:
            bits = (scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
            scale = bits.to(tl.float32, bitcast=True)
        scale = scale * HEADROOM + tl.sum(tl.where(sizes != sizes, sizes, 0.0))  # NaN stays NaN
        tl.store(scales + row, scale)
    else:
        scale = tl.load(scales)
    for start in range(tl.program_id(1) * BLOCK, width, tl.num_programs(1) * BLOCK):
        columns = start + tl.arange(0, BLOCK)
        value = tl.div_rn(_transformed(x, shift, mul, columns, width, positions), scale)
        code = _code(tl.minimum(tl.maximum(value, LOWEST), LARGEST), MANTISSA, SMALLEST_STEP)
        tl.store(out + columns, tl.where(value != value, NAN, code).to(tl.uint8), columns < width)


@triton.jit
def _transformed(
    x: tl.tensor,
    shift: tl.tensor,
    mul: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    inside = columns < width
    value = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if shift is not None:
        value -= tl.load(shift + columns // positions, inside, 0.0)
    if mul is not None:
        value *= tl.load(mul + columns // positions, inside, 0.0)
    return value


@triton.jit
def _code(value: tl.tensor, MANTISSA: tl.constexpr, SMALLEST_STEP: tl.constexpr) -> tl.tensor:
    """The byte of the nearest code. Zero has no sign. A `MANTISSA` of 0 means int8."""
    if MANTISSA == 0:
        return (value + 1.5 * 2.0**23).to(tl.int32, bitcast=True) & 0xFF
    else:
        # In units of the smallest step, the subnormal codes are the integers below 2^MANTISSA.
        steps = tl.abs(value) * (1.0 / SMALLEST_STEP)
        subnormal = (steps + 2.0**23).to(tl.int32, bitcast=True) & 0xFF
        bits, dropped = steps.to(tl.int32, bitcast=True), 23 - MANTISSA
        nearest_even = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
        code = tl.where(
            steps < 2**MANTISSA, subnormal, nearest_even - ((126 + MANTISSA) << MANTISSA)
        )
        return tl.where((value < 0) & (code != 0), code | 0x80, code)


@triton.jit
def _as_codes(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "e4m3fn":
        return byte.to(tl.float8e4nv, bitcast=True)
    elif FORMAT == "e4m3fnuz":
        return byte.to(tl.float8e4b8, bitcast=True)
    elif FORMAT == "e5m2":
        return byte.to(tl.float8e5, bitcast=True)
    elif FORMAT == "e5m2fnuz":
        return byte.to(tl.float8e5b16, bitcast=True)
    else:
        return byte.to(tl.int8, bitcast=True)


@triton.jit
def convolve(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_scale_step: tl.tensor,
    weight_scale_step: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    outputs: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    KERNEL_H: tl.constexpr,
    KERNEL_W: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    GAP_H: tl.constexpr,
    GAP_W: tl.constexpr,
    TOP: tl.constexpr,
    LEFT: tl.constexpr,
    X_FORMAT: tl.constexpr,
    WEIGHT_FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A convolution of codes, as a matmul that reads each patch straight from the image."""
    pixels, terms = out_height * out_width, channels * KERNEL_H * KERNEL_W
    image = (tl.program_id(0) // tl.cdiv(pixels, BLOCK)).to(tl.int64)
    pixel = tl.program_id(0) % tl.cdiv(pixels, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    output = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    top, left = pixel // out_width * STRIDE_H - TOP, pixel % out_width * STRIDE_W - LEFT
    total = tl.zeros((BLOCK, BLOCK), tl.int32 if X_FORMAT == "int8" else tl.float32)
    for start in range(0, terms, BLOCK):
        term = start + tl.arange(0, BLOCK)
        plane = (image * channels + term // (KERNEL_H * KERNEL_W))[:, None]
        down = (term // KERNEL_W % KERNEL_H * GAP_H)[:, None] + top[None, :]
        across = (term % KERNEL_W * GAP_W)[:, None] + left[None, :]
        inside = (term < terms)[:, None] & (down >= 0) & (down < height)
        inside &= (across >= 0) & (across < width)
        patch = tl.load(x + (plane * height + down) * width + across, inside, 0)
        known = (output < outputs)[:, None] & (term < terms)[None, :]
        codes = tl.load(weight + output[:, None] * terms + term[None, :], known, 0)
        a, b = _as_codes(codes, WEIGHT_FORMAT), _as_codes(patch, X_FORMAT)
        if X_FORMAT == "int8":
            total = tl.dot(a, b, total, out_dtype=tl.int32)
        else:  # FP8 tensor cores sum with fewer bits, so hand over to float32 at every step
            total = tl.dot(a, b, total, max_num_imprecise_acc=BLOCK)
    scale = tl.load(weight_scales + output * weight_scale_step, output < outputs, 0.0)
    y = total.to(tl.float32) * (scale * tl.load(x_scales + image * x_scale_step))[:, None]
    if bias is not None:
        y += tl.load(bias + output, output < outputs, 0.0)[:, None]
    place = (image * outputs + output)[:, None] * pixels + pixel[None, :]
    wanted = (output < outputs)[:, None] & (pixel < pixels)[None, :]
    tl.store(out + place, y.to(out.dtype.element_ty), wanted)


@triton.jit
def _tile(
    data: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    terms: tl.tensor,
    FORMAT: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """`TERMS` values of each row from `start` on: floats as they are, and codes as numbers."""
    if FORMAT == "int4" or FORMAT == "e2m1":
        byte, size = start // 2 + tl.arange(0, TERMS // 2), (terms + 1) // 2
        inside = (row < rows)[:, None] & (byte < size)[None, :]
        pairs = tl.load(data + row[:, None] * size + byte[None, :], inside, 0).to(tl.int16)
        nibbles = tl.interleave(pairs & 15, pairs >> 4).to(tl.int16)
        if FORMAT == "int4":
            return nibbles - 8
        else:  # as a float16's sign, exponent and first mantissa bit, it is 2^-14 of its value
            bits = (((nibbles & 8) << 12) | ((nibbles & 7) << 9)).to(tl.int16)
            return (bits.to(tl.float16, bitcast=True) * 2.0**14).to(tl.float16)
    else:
        term = start + tl.arange(0, TERMS)
        inside = (row < rows)[:, None] & (term < terms)[None, :]
        values = tl.load(data + row[:, None] * terms + term[None, :], inside, 0)
        return values if FORMAT == "none" else _as_codes(values, FORMAT)


@triton.jit
def multiply_groups(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    zero_points: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    terms: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    X_FORMAT: tl.constexpr,
    WEIGHT_FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """A matmul whose scales vary along the sum. `TERMS` never spans two groups.

    Each step multiplies the codes themselves, which is exact, and scales its sum in float32.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)
    groups, total = tl.cdiv(terms, group_size), tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, terms, TERMS):
        a = _tile(x, row, rows, start, terms, X_FORMAT, TERMS)
        b = _tile(weight, output, outputs, start, terms, WEIGHT_FORMAT, TERMS)
        block = output // group_rows * groups + start // group_size
        if zero_points is not None:
            b -= tl.load(zero_points + block, output < outputs, 0).to(tl.int16)[:, None]
        if WEIGHT_FORMAT == "int4":
            b = b.to(a.dtype)
        scale = tl.load(weight_scales + block, output < outputs, 0.0).to(tl.float32)[None, :]
        if x_scales is not None:
            scale *= tl.load(x_scales + row * groups + start // group_size, row < rows, 0.0)[
                :, None
            ]
        total += tl.dot(a, tl.trans(b), input_precision="ieee") * scale
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0)[None, :]
    wanted = (row < rows)[:, None] & (output < outputs)[None, :]
    tl.store(out + row[:, None] * outputs + output[None, :], total.to(out.dtype.element_ty), wanted)
