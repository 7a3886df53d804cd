import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ptq
from ptq.numerics.codes import as_fnuz
from tests import models

pytestmark = pytest.mark.filterwarnings("ignore:QOp is exact here")
GPUS = {"sm89": "e4m3fn", "sm90": "e4m3fn", "gfx942": "e4m3fnuz", "gfx950": "e4m3fn"}
PER_TOKEN = {"inputs": {"granularity": "token", "scaling": "dynamic"}}
SCALINGS = [{}, PER_TOKEN, {"weights": {"granularity": "tensor"}}, {"inputs": {"shift": True}}]


def quantized(layer, x, format, **keys):
    return ptq.quantize(nn.Sequential(layer), [x], models.recipe(format, **keys))


@pytest.mark.parametrize(
    ("arch", "native"),
    [
        ("sm75", []),
        ("sm80", ["int8"]),
        ("sm89", ["int8", "e4m3fn"]),
        ("sm90", ["int8", "e4m3fn"]),
        ("sm120", ["int8", "e4m3fn"]),
        ("gfx90a", ["int8"]),
        ("gfx942", ["int8", "e4m3fnuz", "e5m2fnuz", "e4m3fn"]),
        ("gfx950", ["int8", "e4m3fn", "e5m2"]),
        ("gfx1200", ["int8", "e4m3fn", "e5m2"]),
        ("gfx1201", ["int8", "e4m3fn", "e5m2"]),
    ],
)
@pytest.mark.parametrize("format", models.FORMATS)
def test_only_formats_that_the_device_has_reach_a_kernel(pretend, arch, native, format):
    x = torch.randn(2, 3, 21)
    model, calls = quantized(nn.Linear(21, 7), x, format), pretend(arch)
    verdict = ptq.verify(model, [x])
    assert verdict.ok, verdict
    assert len(calls) == (format in native)
    (shown,) = (record.detail for record in verdict.layers if record.check == "qop")
    assert shown.startswith(calls[0].kernel if calls else "float")


@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_gpus_rules_hold_for_awkward_sizes(pretend, arch, dtype, scaling):
    calls = pretend(arch)
    for format in {GPUS[arch], "e4m3fn", "int8"}:
        for m, k, n in ((1, 1, 1), (1, 32, 16), (16, 21, 7), (17, 48, 33)):
            x = (torch.randn(k, m).T + 3).to(dtype)
            layer = nn.Linear(k, n, bias=n != 16, dtype=dtype)
            model = quantized(layer, (torch.randn(40, k) + 3).to(dtype), format, **scaling)
            calls.clear()
            assert (verdict := ptq.verify(model, [x])).ok, verdict
            assert len(calls) == 1
            assert model[0].qop_forward(x).is_contiguous()


def test_bfloat16_leaves_the_kernel_finished_and_fast_accumulation_is_asked_for(pretend):
    x = torch.randn(5, 32).bfloat16()
    model, calls = quantized(nn.Linear(32, 16).bfloat16(), x, "e4m3fn"), pretend("sm90")
    ptq.set_mode(model, "qop")(x)
    ptq.set_mode(model, "qop", fast_accum=True)(x)
    assert [(c.out, c.fast) for c in calls] == [(torch.bfloat16, False), (torch.bfloat16, True)]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)},
        {"kernel_size": 4, "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 2, "padding_mode": "circular"},
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 9, 11), (5, 9, 11), (0, 5, 9, 11)])
@pytest.mark.parametrize(("format", "scaling"), [("e4m3fn", {}), ("int8", PER_TOKEN)])
def test_convolutions_use_the_kernels(pretend, options, shape, format, scaling):
    (layer,) = quantized(nn.Conv2d(5, 7, **options), torch.randn(2, 5, 9, 11), format, **scaling)
    calls, x = pretend("gfx942"), torch.randn(shape)
    torch.testing.assert_close(layer.qop_forward(x), layer.qdq_forward(x))
    assert len(calls) == (x.numel() > 0)


def test_every_e4m3fn_code_is_exactly_twice_its_fnuz_code():
    every = np.arange(256, dtype=np.uint8)
    converted = as_fnuz(torch.from_numpy(every).view(torch.float8_e4m3fn)).view(torch.uint8)
    np.testing.assert_array_equal(
        converted.numpy().view(ml_dtypes.float8_e4m3fnuz).astype(float) * 2,
        every.view(ml_dtypes.float8_e4m3fn).astype(float),
    )


def test_negative_zeros_and_nan_keep_their_meaning_on_mi300(pretend):
    layer, x = nn.Linear(16, 16), torch.randn(3, 16)
    layer.weight.data[:, 0] = x[:, 1] = -1e-12
    (layer,) = quantized(layer, x, "e4m3fn", alpha="none")
    x[2, 2] = torch.nan
    pretend("gfx942")
    torch.testing.assert_close(layer.qop_forward(x), layer.qdq_forward(x), equal_nan=True)


def test_a_format_that_is_not_native_is_announced_once_with_the_recipe_that_is(pretend):
    model = ptq.quantize(models.mlp(), models.mlp_batches(), models.recipe("e4m3fnuz"))
    pretend("sm90")
    with warnings.catch_warnings(record=True, action="always") as messages:
        for x in models.mlp_batches():
            ptq.set_mode(model, "qop")(x)
    assert ["fp8-h100" in str(warning.message) for warning in messages] == [True]


def test_a_kernels_error_is_not_caught(pretend, monkeypatch):
    (layer,) = quantized(nn.Linear(16, 16), x := torch.randn(3, 16), "e4m3fn")
    pretend("sm90")
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer.qop_forward(x)


@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("format", ["e4m3fn", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_tensors_follow_the_same_rules(pretend, arch, format, dtype):
    a = ptq.QuantizedTensor.from_float(torch.randn(5, 21), format, axis=0)
    b = ptq.QuantizedTensor.from_float(torch.randn(21, 9).where(torch.rand(9) < 0.5, -0.0), format)
    calls, expected = pretend(arch), a.dequantize() @ b.dequantize()
    torch.testing.assert_close(torch.mm(a, b, out_dtype=dtype), expected.to(dtype))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("recipe", "native"),
    [
        ("fp8-block", ["sm90"]),
        ("mxfp8", ["sm100", "sm120", "gfx950"]),
        ("mxfp4", ["sm100", "gfx950"]),
        ("nvfp4", ["sm100", "sm120"]),
        ("int4", []),
    ],
)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 32, 7), (130, 288, 200)])
def test_block_formats_reach_their_kernels_in_each_gpus_layout(pretend, recipe, native, m, k, n):
    x = torch.randn(1, m, k) * torch.logspace(-2, 2, k)
    model = ptq.quantize(nn.Sequential(nn.Linear(k, n)), [x], {"extends": recipe, "server": None})
    for arch in ("sm89", "sm90", "sm100", "sm120", "gfx942", "gfx950"):
        calls = pretend(arch)
        assert (verdict := ptq.verify(model, [x])).ok, verdict
        assert [call.kernel for call in calls] == ["block_mm"] * (arch in native)
        assert model[0].qop_forward(x[:, :0]).shape == (1, 0, n)
