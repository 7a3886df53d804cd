import itertools

import pytest
import torch

from ptq.numerics.codes import encode, step_at
from ptq.numerics.formats import FORMATS, Format
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import InputTransform
from ptq.numerics.schemes import Scales, Scheme


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(None, None), (1, None), (1, 4), (1, 7), (2, 5), (2, None), (None, 4), (1, 99)],
)
def test_each_weight_gets_the_scale_of_its_own_block(rows, columns):
    scheme, weight = Scheme(FORMATS["int8"], rows, columns), torch.randn(5, 3, 2, 2)
    amax = scheme.blocks(weight).abs().amax(dim=1).reshape(scheme.scale_shape(weight.shape))
    found = scheme.spread(amax, weight.shape).expand_as(weight).flatten(1)
    matrix, (height, width) = weight.flatten(1), (rows or 5, columns or 12)
    for i, j in itertools.product(range(5), range(12)):
        top, left = i - i % height, j - j % width
        assert found[i, j] == matrix[top : top + height, left : left + width].abs().max()

    scale = scheme.scale_for(amax)
    steps = scheme.spread(scale, weight.shape)
    quantized = Quantized.from_codes(scheme, weight / steps, Scales(scale))
    assert ((quantized.dequantize() - weight).abs() <= 0.5001 * steps).all()


def test_a_format_narrower_than_its_dtype_rounds_to_its_own_grid():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    e2m1, x = Format("e2m1", 4, "float8_e4m3fn", -6.0, 6.0, 1, 0.5), torch.arange(-64, 65) / 8
    expected = x.numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32")
    assert torch.equal(encode(x, e2m1).float(), torch.from_numpy(expected))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_weight_undoes_the_inputs_multiplier(groups):
    x, weight = torch.randn(2, 4, 5, 5).double(), torch.randn(6, 4 // groups, 3, 3).double()
    transform = InputTransform(mul=torch.rand(4) + 0.5)
    moved = transform.into_weight(weight)
    found = torch.conv2d(transform(x, spatial=2).double(), moved, groups=groups)
    torch.testing.assert_close(found, torch.conv2d(x, weight, groups=groups), rtol=0, atol=1e-5)
    torch.testing.assert_close(transform.out_of_weight(moved), weight)


def test_a_table_of_levels_is_fitted_rounded_and_packed():
    levels = (0, 1, -1, 3, -3, 6, -6, 10, -10, 15, -15, 21, -21, 28, -28, 36)
    fmt = Format("table", 4, "int8", -28.0, 36.0, levels=levels)
    scheme, weight, table = Scheme(fmt, 1, 8), torch.randn(6, 21), torch.tensor(levels).float()
    errors = {}
    for method in ("max", "mse"):
        fitted = scheme.fit(weight, method)
        stored = Quantized.from_codes(scheme, scheme.round_weight(weight, fitted), fitted)
        nearest = table[((weight / stored.scales())[..., None] - table).abs().argmin(dim=-1)]
        assert stored.codes.shape == (6, 11) and torch.equal(stored.float_codes(), nearest)
        errors[method] = (stored.dequantize() - weight).norm()
    assert errors["mse"] <= errors["max"]
    assert step_at(torch.tensor([0.0, 6.0, 36.0, -28.0]), fmt).tolist() == [1, 3, 8, 7]
