import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ptq.numerics.codes import decode, encode
from ptq.numerics.formats import FORMATS, NATIVE_FORMATS
from ptq.numerics.schemes import Scheme

FP8 = [name for name in NATIVE_FORMATS if name != "int8"]


def oracle(name):
    return getattr(ml_dtypes, f"float8_{name}")


def grid(name):
    values = np.arange(256, dtype=np.uint8).view(oracle(name)).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def our_bytes(values, name):
    return encode(torch.from_numpy(values), FORMATS[name]).view(torch.uint8).numpy()


@pytest.mark.parametrize("name", FP8)
def test_every_code_decodes_and_encodes_back(name):
    codes = np.arange(256, dtype=np.uint8)
    expected = codes.view(oracle(name)).astype(np.float32)
    found = decode(torch.from_numpy(codes).view(FORMATS[name].dtype)).numpy()
    np.testing.assert_array_equal(found, expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(our_bytes(expected[finite], name), codes[finite])
    assert FORMATS[name].largest == -FORMATS[name].lowest == ml_dtypes.finfo(oracle(name)).max


@pytest.mark.parametrize("name", FP8)
def test_every_midpoint_and_its_neighbours(name):
    middle = (grid(name)[:-1] + grid(name)[1:]) / 2
    values = np.concatenate([middle, np.nextafter(middle, -np.inf), np.nextafter(middle, np.inf)])
    np.testing.assert_array_equal(
        our_bytes(values, name), values.astype(oracle(name)).view(np.uint8)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_overflow_saturates(name):
    fmt = FORMATS[name]
    values = torch.tensor([max(-fmt.lowest, fmt.largest) * 1.01, fmt.largest * 2, 3e38, math.inf])
    assert decode(encode(values, fmt)).tolist() == [fmt.largest] * 4
    assert decode(encode(-values, fmt)).tolist() == [fmt.lowest] * 4


@pytest.mark.parametrize("name", FP8)
def test_zeros_and_nan(name):
    zeros = np.array([0.0, -0.0, 1e-45, -1e-45, -1e-20], dtype=np.float32)
    np.testing.assert_array_equal(our_bytes(zeros, name), zeros.astype(oracle(name)).view(np.uint8))
    nan = our_bytes(np.array([np.nan, -np.nan], dtype=np.float32), name)
    assert np.isnan(nan.view(oracle(name)).astype(np.float32)).all()


def test_int8_rounds_ties_to_even():
    values = np.arange(-130, 130, 0.25, dtype=np.float32)
    expected = np.clip(np.rint(values), -128, 127).astype(np.int8)
    np.testing.assert_array_equal(our_bytes(values, "int8").view(np.int8), expected)
    assert encode(torch.tensor([math.nan, -0.0]), FORMATS["int8"]).tolist() == [0, 0]


@given(st.sampled_from(FP8), st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_any_float_matches_the_oracle(name, values):
    values, largest = np.array(values, dtype=np.float32), FORMATS[name].largest
    expected = np.clip(values, -largest, largest).astype(oracle(name))
    np.testing.assert_array_equal(our_bytes(values, name), expected.view(np.uint8))


@given(st.sampled_from(list(FORMATS)), st.floats(2.0**-30, 2.0**60, width=32), st.integers(0, 3))
def test_power_of_two_scales_follow_the_published_rule(name, amax, margin):
    fmt = FORMATS[name]
    expected = 2.0 ** -(math.floor(math.log2(fmt.largest / amax)) - margin)
    assert (
        Scheme(fmt, power_of_two=True, margin=margin).scale_for(torch.tensor(amax)).item()
        == expected
    )


def test_a_range_that_fits_a_power_of_two_exactly_keeps_it():
    assert (
        Scheme(FORMATS["e4m3fnuz"], power_of_two=True).scale_for(torch.tensor(60.0)).item() == 0.25
    )


def test_the_product_of_two_scales_of_nothing_is_positive():
    scale = Scheme(FORMATS["e5m2"]).scale_for(torch.tensor(0.0))
    assert scale * scale >= torch.finfo(torch.float32).smallest_normal
