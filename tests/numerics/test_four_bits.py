"""int4, e2m1 and e8m0, code by code against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ptq.numerics import scales
from ptq.numerics.codes import decode, encode, round_
from ptq.numerics.formats import FORMATS
from ptq.numerics.packing import pack, unpack
from ptq.numerics.quantizer import rotate

NIBBLES = np.arange(16, dtype=np.uint8)
VALUES = {
    "e2m1": NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "int4": (NIBBLES ^ 8).view(ml_dtypes.int4).astype(np.float32),  # stored with 8 added
}


@pytest.mark.parametrize("name", VALUES)
def test_every_byte_unpacks_to_its_two_codes_and_packs_back(name):
    every, fmt = np.arange(256, dtype=np.uint8)[None], FORMATS[name]
    expected = np.stack([VALUES[name][every & 15], VALUES[name][every >> 4]], -1).reshape(1, -1)
    np.testing.assert_array_equal(unpack(torch.from_numpy(every), fmt, 512), expected)
    odd = torch.from_numpy(expected[:, :511])
    assert torch.equal(unpack(pack(odd, fmt), fmt, 511), odd)
    assert (fmt.lowest, fmt.largest) == (expected.min(), expected.max())


@pytest.mark.parametrize("name", VALUES)
def test_every_code_and_midpoint_and_their_neighbours(name):
    grid, fmt = np.unique(VALUES[name]), FORMATS[name]
    points = np.concatenate([grid, (grid[:-1] + grid[1:]) / 2, np.float32([-100, 100])])
    values = np.concatenate([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)])
    clipped = values.clip(fmt.lowest, fmt.largest)
    oracle = clipped.astype(ml_dtypes.float4_e2m1fn) if name == "e2m1" else np.rint(clipped)
    for found in decode(encode(torch.tensor(values), fmt)), round_(torch.tensor(values), fmt):
        np.testing.assert_array_equal(found, oracle.astype(np.float32))


def test_every_e8m0_scale():
    codes = np.arange(255, dtype=np.uint8)
    expected = torch.from_numpy(codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))
    assert torch.equal(scales.from_storage(torch.from_numpy(codes), None), expected)
    np.testing.assert_array_equal(scales.to_storage(expected, "e8m0", None), codes)
    for factor in (0.75, 1.0, 1.4):
        assert torch.equal(scales.nearest(expected[2:] * factor, "e8m0", None), expected[2:])


def test_the_rotation_is_sylvesters_matrix_in_blocks():
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    x = torch.randn(3, 64)
    torch.testing.assert_close(rotate(x, 32), x @ torch.block_diag(signs, signs) / 32**0.5)
