"""The hardware path, on a CPU: `torch._scaled_mm` runs there, but enforces no GPU's rules."""

import pytest
import torch
from torch import nn

import ptq
from ptq import kernels
from tests import models


@pytest.fixture
def calls(monkeypatch):
    seen, real = [], torch._scaled_mm

    def strict(a, b, *, scale_a, scale_b, out_dtype, use_fast_accum):
        assert a.dim() == b.dim() == 2
        assert a.shape[1] % 16 == b.shape[1] % 16 == 0
        assert a.stride() == (a.shape[1], 1), "A is row-major"
        assert b.stride() == (1, b.shape[0]), "B is column-major"
        assert scale_a.shape == scale_b.shape == ()
        assert scale_a.dtype == scale_b.dtype == out_dtype == torch.float32
        assert not use_fast_accum
        seen.append((a.dtype, b.dtype))
        return real(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", strict)
    return seen


@pytest.mark.parametrize(
    ("arch", "native"),
    [
        ("cpu", []),
        ("sm80", []),
        ("sm89", ["e4m3fn"]),
        ("sm90", ["e4m3fn"]),
        ("sm120", ["e4m3fn"]),
        ("gfx90a", []),
        ("gfx942", ["e4m3fnuz", "e5m2fnuz"]),
        ("gfx950", ["e4m3fn", "e5m2"]),
    ],
)
@pytest.mark.parametrize("format", models.FORMATS)
def test_only_formats_that_the_device_has_reach_the_kernel(
    monkeypatch, calls, arch, native, format
):
    monkeypatch.setattr(kernels, "architecture", lambda device: arch)
    x = torch.randn(2, 3, 21)
    layer = ptq.quantize(nn.Sequential(nn.Linear(21, 7)), [x], models.recipe(format))[0]
    torch.testing.assert_close(layer.qop_forward(x), layer.qdq_forward(x))
    assert len(calls) == (format in native)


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
def test_convolutions_use_the_kernel(monkeypatch, calls, options, shape):
    monkeypatch.setattr(kernels, "architecture", lambda device: "gfx942")
    model = nn.Sequential(nn.Conv2d(5, 7, **options))
    layer, x = (
        ptq.quantize(model, [torch.randn(2, 5, 9, 11)], models.recipe())[0],
        torch.randn(shape),
    )
    torch.testing.assert_close(layer.qop_forward(x), layer.qdq_forward(x))
    assert len(calls) == (x.numel() > 0)


@pytest.mark.gpu
@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("name", ["cnn", "llama"])
def test_both_forwards_verify_on_this_gpu(name, format):
    build, data = models.ZOO[name]
    model = ptq.quantize(build().cuda(), data(), models.recipe(format))
    assert ptq.verify(model, data()).ok
