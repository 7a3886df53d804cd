"""The Triton kernels against float64: in Triton's interpreter, or on a GPU if there is one."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ptq
from ptq.kernels import devices
from ptq.layers import parts_of
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scheme
from tests import models

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), *[pytest.mark.gpu] * HAS_GPU]
PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}
HALVES = [torch.float16, *[torch.bfloat16] * HAS_GPU]  # the interpreter's bfloat16 is wrong


@pytest.fixture
def on(pretend, monkeypatch):
    """Opt in, on this GPU. Without one it is pretended, and on another the test is skipped."""

    def choose(arch):
        monkeypatch.setenv("PTQ_TRITON", "1")
        if not HAS_GPU:
            pretend(arch)
        elif devices.reads_only_fnuz(torch.device(DEVICE)) != (arch == "gfx942"):
            pytest.skip(f"for {arch}")

    return choose


def check(layer, kernel, recipe, inputs, dtype=torch.float32):
    """The layer in QOp is within the rounding of float32 and of `dtype` from float64."""
    model, inputs = nn.Sequential(layer).to(DEVICE, dtype), [x.to(DEVICE, dtype) for x in inputs]
    (layer,) = ptq.set_mode(ptq.quantize(model, inputs[:1], recipe), "qop")
    parts = parts_of(layer)
    assert parts.kernel().kernel == kernel
    for x in inputs:
        weight = parts.weight.centered(parts.weight.float_codes()).double() * parts.weight.scales()
        exact = layer.geometry.apply(parts.inputs.fake_quantize(x).double(), weight)
        exact += layer.geometry.on_channels(parts.bias)
        assert (found := layer(x)).dtype == dtype
        assert models.distance(found, exact) < max(
            1e-3 if HAS_GPU else 1e-6, torch.finfo(dtype).eps
        )
    assert layer(inputs[0][:0]).shape == (0, *layer(inputs[0]).shape[1:])
    assert (verdict := ptq.verify(model, inputs[:1])).ok, verdict


@pytest.mark.parametrize("format", models.FORMATS)
def test_every_tie_and_every_special_value_gets_the_right_code(format):
    from ptq.kernels.triton_calls import encode

    fmt = FORMATS[format]
    codes = torch.arange(256, dtype=torch.uint8).view(fmt.dtype).float()
    codes = codes[codes.isfinite()].sort().values
    ties, far = (codes[1:] + codes[:-1]) / 2, torch.tensor(1e9)
    special = torch.tensor([1e30, -1e30, torch.inf, -torch.inf, torch.nan, -1e-30])
    x = torch.cat([codes, ties, ties.nextafter(far), ties.nextafter(-far), special])
    found, _ = encode(x[None].to(DEVICE), Quantizer(Scheme(fmt), torch.ones((), device=DEVICE)))
    clamped = x.numpy().clip(fmt.lowest, fmt.largest)
    if fmt.is_integer:
        expected = np.nan_to_num(np.rint(clamped))
    else:
        expected = clamped.astype(getattr(ml_dtypes, fmt.storage)).astype(np.float32)
    np.testing.assert_array_equal(found[0].float().cpu().numpy(), expected)


@pytest.mark.parametrize("spatial", [0, 2])
@pytest.mark.parametrize("options", [{}, {"power_of_two": True, "margin": 2}])
def test_dynamic_scales_are_those_of_pytorch(spatial, options):
    from ptq.kernels.triton_calls import encode

    x = torch.randn((4, 5, 21, 13) if spatial else (4, 2, 1100), device=DEVICE).half()
    shift, mul = torch.randn(2, x.shape[-1 - spatial], device=DEVICE)
    x[1].view(-1)[7] = torch.nan
    scheme = Scheme(FORMATS["e4m3fn"], 1, **options)
    inputs = Quantizer(scheme, None, InputTransform(shift, mul), spatial)
    (codes, scale), (smoothed, expected) = encode(x, inputs), inputs.prepare(x)
    assert not (codes[1].float() * scale[1]).isfinite().all()
    real = [0, 2, 3]
    assert torch.equal(scale[real], expected[real])
    assert torch.equal(codes.float()[real], scheme.round(smoothed, expected)[real])


@pytest.mark.parametrize(("format", "kernel"), [("e4m3fn", "scaled_mm"), ("int8", "int_mm")])
@pytest.mark.parametrize("inputs", [{"shift": True}, PER_TOKEN])
def test_a_linear_layer_takes_its_codes_from_triton(on, monkeypatch, format, kernel, inputs):
    from ptq.kernels import triton_calls

    on("sm90")
    calls, real = [], triton_calls.encode
    monkeypatch.setattr(triton_calls, "encode", lambda *given: calls.append(1) or real(*given))
    data = [torch.randn(3, 9, 40) + 1, torch.randn(40, 2).T, torch.randn(40)]
    check(nn.Linear(40, 24), kernel, models.recipe(format, inputs=inputs), data)
    assert len(calls) >= len(data)


CONVOLUTIONS = {
    "padded": (lambda: nn.Conv2d(9, 70, 3, padding=1), (2, 9, 9, 8)),
    "uneven": (lambda: nn.Conv2d(3, 5, (2, 3), (2, 1), (0, 2), (1, 2)), (2, 3, 9, 8)),
    "reflected": (lambda: nn.Conv2d(3, 5, 4, padding="same", padding_mode="reflect"), (2, 3, 6, 7)),
    "1d": (lambda: nn.Conv1d(6, 4, 5, 2, 3), (2, 6, 30)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("arch", "format", "inputs"),
    [
        ("gfx942", "e4m3fnuz", {}),
        ("gfx942", "e4m3fn", PER_TOKEN),
        ("sm90", "e4m3fn", {"scaling": "dynamic"}),
        ("sm90", "int8", PER_TOKEN),
    ],
)
def test_convolutions(on, name, arch, format, inputs):
    on(arch)
    make, shape = CONVOLUTIONS[name]
    data = [torch.randn(shape), 3 * torch.randn(shape[1:])]
    check(make(), "triton_conv", models.recipe(format, inputs=inputs), data)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    ("terms", "keys"),
    [
        (128, {}),
        (101, {"weights": {"group_size": 48, "zero_point": True, "scale_format": "float16"}}),
        (70, {"weights": {"group_size": None, "scale_format": "float32"}}),
        (64, {"smoothing": {"alpha": 0.5, "fold": False}, "weights": {"group_rows": 8}}),
    ],
)
def test_int4(on, dtype, terms, keys):
    on("sm90")
    data = [torch.randn(2, 35, terms), torch.randn(terms)]
    check(
        nn.Linear(terms, 70), "triton_int4", {"extends": "int4", "server": None} | keys, data, dtype
    )


@pytest.mark.parametrize("recipe", ["fp8-block", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("arch", ["gfx942", "sm89"])
def test_block_scales(on, arch, recipe):
    on(arch)
    data = [torch.randn(20, 160) * torch.logspace(-2, 2, 160)]
    if HAS_GPU and ptq.kernels.kernel_for(torch.device(DEVICE), recipe, recipe, 160) == "block_mm":
        pytest.skip("this GPU has a kernel of its own")
    check(nn.Linear(160, 130), "triton_blocks", {"extends": recipe, "server": None}, data)


def test_they_are_opt_in(pretend, monkeypatch):
    pretend("sm90")
    model = ptq.quantize(nn.Sequential(nn.Conv1d(2, 2, 3)), [torch.randn(2, 2, 9)], "fp8-h100")
    assert parts_of(model[0]).kernel().kernel == "scaled_mm"
    monkeypatch.setenv("PTQ_TRITON", "1")
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    with pytest.raises(ptq.PtqError, match="needs Triton"):
        parts_of(model[0]).kernel()
