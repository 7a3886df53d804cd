import copy
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import ptq
from tests import models

LARGEST = {"e4m3fnuz": 240, "e4m3fn": 448, "e5m2": 57344, "e5m2fnuz": 57344}


def quantized(layer, x, *args, **keys):
    return ptq.quantize(nn.Sequential(copy.deepcopy(layer)), [x], models.recipe(*args, **keys))[0]


def rounded(values, format):
    """To the format's grid, by NumPy and ml_dtypes, in float64."""
    values = values.detach().numpy()
    if format == "int8":
        return torch.from_numpy(np.clip(np.rint(values), -128, 127)).double()
    codes = np.clip(values, -LARGEST[format], LARGEST[format]).astype(
        getattr(ml_dtypes, f"float8_{format}")
    )
    return torch.from_numpy(codes.astype(np.float64))


def assert_matches_float64(float_layer, layer, x, format):
    """The float layer's own forward, in float64, on operands that ml_dtypes rounded."""
    spatial = [1, 1] if isinstance(float_layer, nn.Conv2d) else []
    codes = rounded(x * layer.input_mul.view(-1, *spatial) / layer.input_scale, format)
    oracle = copy.deepcopy(float_layer).double()
    oracle.weight.data = layer.weight_codes.double() * layer.weight_scale.view(-1, 1, *spatial)
    if layer.bias is not None:
        oracle.bias.data = layer.bias.double()
    expected = oracle(codes * layer.input_scale.double()).float()
    for qop in (False, True):
        torch.testing.assert_close(layer(x, qop=qop), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 1, 3), (2, 1, 2, 3), (0,), (2, 0)])
def test_linear(format, bias, leading):
    linear = nn.Linear(13, 7, bias=bias)
    layer = quantized(linear, torch.randn(32, 13), format)
    assert_matches_float64(linear, layer, torch.randn(*leading, 13) * 1.5, format)
    assert layer.weight_codes.element_size() == 1


@pytest.mark.parametrize("format", ["e4m3fnuz", "int8"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "bias": False},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)},
        {"kernel_size": 3, "groups": 2, "padding": "valid"},
        {"kernel_size": 3, "groups": 6, "padding": 1},
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": 4, "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "replicate", "stride": 2},
        {"kernel_size": 3, "padding": 2, "padding_mode": "circular", "groups": 3},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv(format, options):
    conv = nn.Conv2d(6, 12, **options)
    x = torch.randn(4, 6, 9, 11) * torch.logspace(-1, 1, 6).view(6, 1, 1)
    layer = quantized(conv, x, format)
    for inputs in (x, x[0], x[:0]):
        assert_matches_float64(conv, layer, inputs, format)
    assert models.distance(layer(x), conv(x)) < 0.06
    assert (layer.in_channels, layer.out_channels) == (6, 12)
    assert (layer.kernel_size, layer.stride, layer.groups) == (
        conv.kernel_size,
        conv.stride,
        conv.groups,
    )


def test_hugging_face_conv1d_is_a_transposed_linear():
    conv1d, x = Conv1D(nf=7, nx=13), torch.randn(2, 5, 13)
    layer = quantized(conv1d, x, "int8")
    assert isinstance(layer, ptq.QuantLinear)
    assert models.distance(layer(x), conv1d(x)) < 0.02
    assert models.distance(layer.weight, conv1d.weight) < 0.02
    assert (layer.nx, layer.nf) == (13, 7)


@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_dynamic_scales_follow_the_input(granularity):
    linear, inputs = (
        nn.Linear(13, 7, bias=False),
        {"scaling": "dynamic", "granularity": granularity},
    )
    layer = quantized(linear, torch.randn(8, 13), "int8", "none", inputs=inputs)
    x = torch.randn(3, 13) * torch.tensor([[1e4], [1.0], [0.0]])
    scale = (x.abs().amax(1, keepdim=True) if granularity == "token" else x.abs().max()) / 127
    expected = F.linear((rounded((x / scale).nan_to_num(), "int8") * scale).float(), layer.weight)
    for qop in (False, True):
        torch.testing.assert_close(layer(x, qop=qop), expected, rtol=1e-4, atol=1e-5)
        assert layer(x[:0], qop=qop).shape == (0, 7)


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("qop", [False, True])
def test_inputs_past_the_range_saturate_and_nan_stays_nan_in_fp8(format, qop):
    layer = quantized(nn.Linear(4, 3), torch.randn(8, 4), format)
    huge = layer(torch.full((4,), 1e6), qop=qop)
    assert huge.isfinite().all()
    assert torch.equal(layer(torch.full((4,), torch.inf), qop=qop), huge)
    assert layer(torch.tensor([1, torch.nan, 0, 0]), qop=qop).isnan().all() == (format != "int8")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", ["e4m3fnuz", "e5m2", "int8"])
def test_half_precision_near_its_limit(dtype, format):
    linear = nn.Linear(64, 8).to(dtype)
    linear.weight.data *= 1e-2
    x = (torch.rand(16, 64) * 60000).to(dtype)
    layer = quantized(linear, x, format)
    assert layer.weight_scale.dtype == layer.input_scale.dtype == torch.float32
    assert layer.weight.dtype == dtype
    for qop in (False, True):
        assert layer(x, qop=qop).dtype == dtype
        assert models.distance(layer(x, qop=qop), linear(x)) < 0.15


@pytest.mark.parametrize("format", ["e4m3fnuz", "int8"])
@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda m: m.half(), torch.float16),
        (lambda m: m.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda m: m.type(torch.float64), torch.float64),
        (lambda m: m.share_memory(), torch.float32),
        (copy.deepcopy, torch.float32),
    ],
)
def test_conversions_leave_codes_and_scales_intact(format, convert, dtype):
    x = torch.randn(8, 4)
    layer = quantized(nn.Linear(4, 3), x, format)
    before = copy.deepcopy(dict(layer.named_buffers()))
    layer = convert(nn.Sequential(layer))[0]
    for name, tensor in before.items():
        assert layer.state_dict()[name].dtype == tensor.dtype
        assert torch.equal(layer.state_dict()[name].double(), tensor.double())
    assert layer.weight.dtype == layer.bias.dtype == layer(x.to(dtype)).dtype == dtype


def test_autocast_changes_only_the_output_dtype():
    x = torch.randn(8, 4)
    layer = quantized(nn.Linear(4, 3), x)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x)
    assert torch.equal(found, layer(x).bfloat16())


def test_the_mode_chooses_the_forward(monkeypatch):
    model = ptq.quantize(nn.Sequential(nn.Linear(4, 3)), [torch.randn(8, 4)])
    monkeypatch.setattr(ptq.QuantLinear, "qop_forward", lambda self, x: "qop")
    monkeypatch.setattr(ptq.QuantLinear, "qdq_forward", lambda self, x: "qdq")
    assert (model(None), model[0](None, qop=True)) == ("qdq", "qop")
    ptq.set_mode(model, "qop")
    assert (model(None), model[0](None, qop=False)) == ("qop", "qdq")
    with pytest.raises(ptq.PtqError, match="'qdq' or 'qop'"):
        ptq.set_mode(model, "fast")
    with pytest.raises(ptq.PtqError, match="no quantized layers"):
        ptq.set_mode(models.mlp(), "qop")


def test_one_channel_is_not_broadcast_over_the_multiplier():
    with pytest.raises(ptq.PtqError, match="takes 4 input channels"):
        quantized(nn.Linear(4, 3), torch.randn(8, 4))(torch.randn(8, 1))


def test_no_other_package_uses_a_layers_private_members():
    layer = ptq.quantize(models.mlp(), models.mlp_batches())[0]
    private = {name for name in set(dir(layer)) - set(dir(nn.Linear(1, 1))) if name[0] == "_"}
    pattern, root = re.compile(rf"""[."']({"|".join(private)})\b"""), Path(ptq.__file__).parent
    others = [path for path in root.rglob("*.py") if path.parent.name != "layers"]
    assert private and not [path for path in others if pattern.search(path.read_text("utf-8"))]
