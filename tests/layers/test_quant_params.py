import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import ptq

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "quant-params"

ENTRY = {
    "smoothquant_mul": [0.5, 2.0, 1.0],
    "smoothquant_mul_shape": [1, 1, 3],
    "input_scale": 0.03,
    "input_zp": 0.0,
    "input_zp_dtype": "torch.int8",
    "weight_scale": [0.004, 0.005],
    "weight_scale_shape": [2, 1],
    "weight_zp": [-26.0, 10.0],
}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs checkpoints written by Brevitas")
@pytest.mark.parametrize("name", ["fp8", "int8"])
@pytest.mark.parametrize("qop", [False, True])
def test_brevitas_outputs_are_reproduced(name, qop):
    entries = json.loads((SAMPLES / name / "quant_params.json").read_text())
    floats = nn.ModuleDict({"conv": nn.Conv2d(4, 6, 3), "fc": nn.Linear(6, 5)})
    floats.load_state_dict(load_file(SAMPLES / name / "params.safetensors"))
    conv = ptq.QuantConv2d.from_quant_param(floats.conv, entries["conv"])
    fc = ptq.QuantLinear.from_quant_param(floats.fc, entries["fc"])
    expected = load_file(SAMPLES / name / "expected.safetensors")
    found = fc(conv(expected["input"], qop=qop).flatten(2).transpose(1, 2), qop=qop)
    torch.testing.assert_close(found, expected["output"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("convert", [lambda v: v, torch.tensor])
@pytest.mark.parametrize("output_scale", [None, 0.02])
@pytest.mark.parametrize("qop", [False, True])
def test_asymmetric_int8_matches_torchs_fake_quantization(convert, output_scale, qop):
    linear, x = nn.Linear(3, 2), torch.randn(2, 9, 3)
    entry = {k: v if isinstance(v, str) else convert(v) for k, v in ENTRY.items()}
    layer = ptq.QuantLinear.from_quant_param(linear, entry | {"output_scale": output_scale})
    scales, zeros = torch.tensor(ENTRY["weight_scale"]), torch.tensor(ENTRY["weight_zp"]).int()
    expected = F.linear(
        torch.fake_quantize_per_tensor_affine(x * torch.tensor([0.5, 2, 1]), 0.03, 0, -128, 127),
        torch.fake_quantize_per_channel_affine(linear.weight, scales, zeros + 128, 0, 0, 255),
        linear.bias,
    )
    if output_scale:
        expected = torch.fake_quantize_per_tensor_affine(expected, output_scale, 0, -128, 127)
    torch.testing.assert_close(layer(x, qop=qop), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_scale": None}, "no input_scale"),
        ({"input_scale": 0.0}, "input_scale has to be positive"),
        ({"input_scale": "big"}, "not a number"),
        ({"input_zp": 3}, "zero point of 0"),
        ({"input_zp_dtype": "torch.uint8"}, "expected one of"),
        ({"input_zp_dtype": "torch.float8_e4m3fn"}, "weight_zp has to be 0 for FP8"),
        ({"weight_scale": [1.0] * 3}, "3 values; this layer takes 2"),
        ({"weight_scale_shape": [1, 2]}, "per output channel"),
        ({"smoothquant_mul": [1, float("nan"), 1]}, "NaN"),
        ({"act_scale": 1.0}, "cannot honour: act_scale"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(change, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.QuantLinear.from_quant_param(nn.Linear(3, 2), ENTRY | change)


def test_the_layer_has_to_be_of_the_right_kind():
    with pytest.raises(ptq.PtqError, match="expected a conv2d layer"):
        ptq.QuantConv2d.from_quant_param(nn.Linear(3, 2), ENTRY)
