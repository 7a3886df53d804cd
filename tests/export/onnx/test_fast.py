"""The graph of int8-onnxruntime-fast: what ONNX Runtime fuses it into, and that it is exact."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptq
from ptq.layers import quant_layers
from tests import models

FAST = "int8-onnxruntime-fast"
SPELLED_OUT = {
    "FusedMatMul": 2,
    "Softmax": 2,
    "MatMul": 2,
    "Expand": 2,
}  # those are of the mask, not of keys


def operators(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    with open(options.optimized_model_filepath, "rb") as file:
        return Counter(node.op_type for node in onnx.load_from_string(file.read()).graph.node)


@pytest.mark.parametrize(
    ("name", "shapes", "present"),
    [
        ("bert", None, {"If": 2, "Gelu": 2, "LayerNormalization": 5, "QuantizeLinear": 10}),
        ("bert", {"input_ids": (1, 16)}, {"If": 2, "Gelu": 2}),
        ("llama", None, {"SimplifiedLayerNormalization": 5, "QuantizeLinear": 9} | SPELLED_OUT),
    ],
)
def test_each_layer_is_one_kernel_and_attention_copies_nothing(tmp_path, name, shapes, present):
    build, data = models.ZOO[name]
    model, path = ptq.quantize(build(), data(), FAST), tmp_path / "m.onnx"
    ptq.export_onnx(model, data()[0], path, shapes=shapes)
    assert next(each.version for each in onnx.load(path).opset_import if not each.domain) == 21
    expected = dict.fromkeys(("MatMul", "Gemm", "Softmax", "SkipLayerNormalization"), 0)
    expected |= present | {"MatMulIntegerToFloat": len(quant_layers(model))}
    found = operators(path)
    assert {op: found[op] for op in expected} == expected


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, attention_mask):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, attention_mask[:, None, None].bool())
        y = y + F.scaled_dot_product_attention(
            q, k[:, :, :1], v[:, :, :1], is_causal=True, scale=2.0
        )
        return self.out(F.rms_norm(y.transpose(1, 2).flatten(2), (16,), x[0, 0]))


def test_a_mask_that_broadcasts_and_a_convolution_pass_the_proof(tmp_path):
    batch = {"x": torch.randn(2, 9, 16), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
    assert ptq.export_onnx(ptq.quantize(Attending(), [batch], FAST), batch, tmp_path / "a.onnx").ok
    model = ptq.quantize(models.resnet(), data := models.image_batches(), FAST)
    assert ptq.export_onnx(model, data[0], tmp_path / "r.onnx").ok


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_no_pair_of_products_overflows_16_bits(rounding, granularity):
    data = [torch.randn(200, 65) @ torch.randn(65, 65)]
    keys = {"rounding": rounding, "granularity": granularity}
    errors = []
    for change in ({"limit_pairs": False, "margin": 1}, {}):
        model = nn.Sequential(nn.Linear(65, 300))
        nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(0))
        weight = model[0].weight.detach()
        ptq.quantize(model, data, {"extends": FAST, "weights": keys | change})
        errors.append(models.distance(model[0].weight, weight))
    pairs = np.pad(model[0].weight_codes.numpy().astype(int), ((0, 0), (0, 1))).reshape(300, -1, 2)
    assert 255 * pairs.clip(min=0).sum(axis=2).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(axis=2).min() >= -(2**15)
    assert errors[1] < 0.8 * errors[0]  # than with 7 bits


def test_the_largest_inputs_do_not_saturate(tmp_path):
    model = nn.Sequential(nn.Linear(256, 64))
    model[0].weight.data.abs_().pow_(4)[::2].neg_()
    ptq.quantize(model, [torch.randn(64, 256)], FAST)
    ptq.export_onnx(model, torch.randn(3, 256), tmp_path / "m.onnx")
    assert model[0].weight_codes.max() > 90
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for loud in (torch.full((rows, 256), 1e4) for rows in (1, 9)):
        found = session.run(None, {session.get_inputs()[0].name: loud.numpy()})[0]
        assert models.distance(torch.from_numpy(found), model(loud)) < 1e-6
