import contextlib
import copy
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from ptq import PtqError, QuantizedTensor, kernels
from tests import models

quantized = QuantizedTensor.from_float


@pytest.fixture(params=[contextlib.nullcontext, torch.inference_mode], autouse=True)
def _in_both_modes(request):
    with request.param():
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("format", models.FORMATS)
def test_values_match_ml_dtypes(format):
    x = torch.randn(9, 7).half()
    q = quantized(x, format, scale=0.05)
    scaled = x.float().numpy() / np.float32(0.05)
    codes = (
        scaled.round()
        if format == "int8"
        else scaled.astype(getattr(ml_dtypes, f"float8_{format}"))
    )
    expected = (codes.astype(np.float32) * np.float32(0.05)).astype(np.float16)
    np.testing.assert_array_equal(q.dequantize().numpy(), expected)
    assert (q.dtype, q.shape, q.format, q.codes.element_size()) == (x.dtype, x.shape, format, 1)
    for shape in ((3, 2), (0, 2), ()):
        assert torch.equal(quantized(torch.zeros(shape), format).dequantize(), torch.zeros(shape))


def test_computed_scales():
    x = torch.tensor([[1.0, -100, math.inf], [3, math.nan, 0]])
    assert quantized(x, "e4m3fn").scale.item() == pytest.approx(100 / 448)
    assert quantized(x, "e4m3fn", power_of_two=True, margin=1).scale == 2.0 ** -(2 - 1)
    assert quantized(x, "int8", axis=0).scale.flatten().tolist() == pytest.approx(
        [100 / 127, 3 / 127]
    )
    assert quantized(x, "e4m3fn").dequantize().isnan().tolist() == x.isnan().tolist()


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("by_row", [False, True])
def test_products_use_the_kernel(kernel_calls, format, by_row):
    x = quantized(torch.randn(3, 2, 10), format, axis=(0, 1) if by_row else None)
    w, bias = quantized(torch.randn(7, 10), format, axis=0 if by_row else None), torch.randn(7)
    rows = x.view(6, 10)
    products = [
        lambda x, rows, w, bias: F.linear(x, w, bias),
        lambda x, rows, w, bias: F.linear(x.transpose(0, 1), w),
        lambda x, rows, w, bias: torch.mm(rows, w.t()),
        lambda x, rows, w, bias: rows @ w.T,
        lambda x, rows, w, bias: torch.addmm(bias, rows, w.t(), alpha=0.5, beta=-2),
        lambda x, rows, w, bias: torch.addmm(bias * math.nan, rows, w.t(), beta=0),
    ]
    for product in products:
        exact = product(*(t.dequantize().double() for t in (x, rows, w)), bias.double())
        torch.testing.assert_close(product(x, rows, w, bias), exact.float())
    assert x.linear(w, bias, out_dtype=torch.float16).dtype == torch.float16
    assert torch.addmm(bias, rows, w.t(), out_dtype=torch.bfloat16).dtype == torch.bfloat16
    assert len(kernel_calls) == len(products) + 2


def test_a_scale_along_the_sum_or_a_float_operand_dequantizes(kernel_calls):
    a, b = quantized(torch.randn(4, 6), axis=1), quantized(torch.randn(6, 5))
    for left in (a, a.dequantize()):
        torch.testing.assert_close(left @ b, a.dequantize() @ b.dequantize())
    assert not kernel_calls


def test_nan_in_either_operand_reaches_the_product():
    x = torch.eye(3).fill_diagonal_(1)
    x[0, 0] = math.nan
    for format in ("e4m3fn", "e4m3fnuz"):
        q = quantized(x, format)
        assert torch.equal((q @ q).isnan(), (x @ x).isnan())


@pytest.mark.parametrize(
    ("axis", "view", "stays"),
    [
        (None, lambda t: t.view(-1), True),
        (None, lambda t: t.transpose(0, 2).reshape(6, 8), True),
        (0, lambda t: t.reshape(4, 12), True),
        (0, lambda t: t.view(2, 2, 12), True),
        (0, lambda t: t.flatten(1).t(), True),
        (2, lambda t: t.reshape(8, 6).transpose(0, 1)[1:], True),
        (0, lambda t: t[1].unsqueeze(0), True),
        (0, lambda t: t.view(8, 6), False),
        (2, lambda t: t.reshape(-1), False),
    ],
)
def test_views_stay_quantized_while_the_scale_can_follow(axis, view, stays):
    q = quantized(torch.randn(4, 2, 6), axis=axis)
    found = view(q)
    assert isinstance(found, QuantizedTensor) == stays
    assert torch.equal(found.dequantize() if stays else found, view(q.dequantize()))


def test_copies_keep_the_codes_and_other_operators_dequantize(tmp_path):
    q = quantized(torch.randn(4, 6), "e5m2", axis=0)
    torch.save(q, tmp_path / "q.pt")
    save_file(q.state_dict("fc."), tmp_path / "q.safetensors")
    stored = load_file(tmp_path / "q.safetensors")
    assert set(stored) == {"fc.weight", "fc.weight_scale"}
    reloaded = [torch.load(tmp_path / "q.pt"), QuantizedTensor.from_state_dict(stored, "fc.")]
    for other in (
        q.clone(),
        q.detach(),
        q.half().to("cpu", torch.float32),
        copy.deepcopy(q),
        *reloaded,
    ):
        assert torch.equal(other.codes.view(torch.uint8), q.codes.view(torch.uint8))
        assert torch.equal(other.dequantize(), q.dequantize())
    assert (q.bfloat16().dtype, q.to("meta").scale.device.type) == (torch.bfloat16, "meta")
    for operator in (torch.relu, torch.sum, lambda t: torch.cat([t, t]) + 1, lambda t: t.int()):
        assert type(operator(q)) is torch.Tensor
        assert torch.equal(operator(q), operator(q.dequantize()))
    assert q.tolist() == q.dequantize().tolist()
    assert torch.equal(torch.zeros(4, 6).add_(q), q.dequantize())


def test_a_module_with_a_quantized_weight_loads_its_state_dict():
    layers, x = [nn.Linear(6, 4) for _ in range(2)], torch.randn(3, 6)
    for layer in layers:
        layer.weight = nn.Parameter(quantized(layer.weight), requires_grad=False)
    layers[0].load_state_dict(layers[1].state_dict())
    assert torch.equal(layers[0](quantized(x)), layers[1](quantized(x)))


@pytest.mark.parametrize(
    "change",
    [
        lambda q: q.add_(1),
        lambda q: q[0].zero_(),
        lambda q: q.chunk(2)[0].zero_(),
        lambda q: q.__setitem__(0, 1.0),
        lambda q: q.copy_(torch.ones(4, 6)),
        lambda q: q[:2].copy_(quantized(torch.ones(2, 6))),
        lambda q: torch.add(torch.ones(4, 6), 1, out=q),
    ],
)
def test_changes_in_place_raise(change):
    with pytest.raises(PtqError, match="in place"):
        change(quantized(torch.randn(4, 6)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp8"}, "one of e4m3fnuz"),
        ({"tensor": torch.ones(2).long()}, "float tensor"),
        ({"scale": 0.0}, "positive"),
        ({"scale": torch.ones(4)}, "name its axis"),
        ({"scale": torch.ones(3), "axis": 0}, "does not fit"),
        ({"scale": 1.0, "margin": 1}, "computed scale"),
        ({"axis": 2}, "no axis 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(PtqError, match=message):
        quantized(**{"tensor": torch.ones(4, 4)} | arguments)
