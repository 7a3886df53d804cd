"""Graphs whose layers keep their inputs in float, as int4's do."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ptq
from ptq.layers import quant_layers
from tests import models
from tests.experts.mixtures import mixture

INT4 = {"extends": "int4", "server": None, "weights": {"group_size": 16}}


def variant(**weights):
    return INT4 | {"weights": INT4["weights"] | weights, "operators": ["linear", "conv2d"]}


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_int4_runs_on_matmulnbits(tmp_path, name):
    build, data = models.ZOO[name]
    model, batch, path = ptq.quantize(build(), data(), INT4), data()[0], tmp_path / "m.onnx"
    ptq.export_onnx(model, batch, path)
    count, stored = len(quant_layers(model)), onnx.load(path).graph.initializer
    assert sum(t.data_type == onnx.TensorProto.INT4 and "codes" in t.name for t in stored) == count
    for level, tolerance in (None, 0.05), ("1", 1e-5):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        if level:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", level)
        logits = onnxruntime.InferenceSession(path, options).run(
            ["logits"], {key: tensor.numpy() for key, tensor in batch.items()}
        )
        assert models.distance(torch.tensor(logits[0]), models.output(model, batch)) < tolerance
        nodes = onnx.load(tmp_path / "optimized.onnx").graph.node
        assert sum(node.op_type == "MatMulNBits" for node in nodes) == count


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.parametrize(
    "recipe",
    [
        variant(zero_point=True),
        variant(group_size=5),
        variant(format="int8"),
        variant(format="e4m3fn"),
        variant(group_size=None, scale_format="float32"),
        {"extends": "int8", "inputs": {"format": "none"}},
        {"extends": "int8", "overrides": [{"match": "0", "inputs": {"format": "none"}}]},
    ],
    ids=["zero", "ragged", "int8", "fp8", "channel", "unfolded", "mixed"],
)
def test_other_weights_pass_the_proof(tmp_path, name, recipe):
    build, data = models.ZOO[name]
    assert ptq.export_onnx(ptq.quantize(build(), data(), recipe), data()[0], tmp_path / "m.onnx").ok


def test_half_precision_and_experts(tmp_path):
    batches = models.token_batches()
    half = ptq.quantize(models.mlp(), rows := models.mlp_batches(), INT4).half()
    assert ptq.export_onnx(half, rows[0].half(), tmp_path / "a.onnx").ok
    experts = ptq.quantize(mixture("Mixtral"), batches, INT4)
    assert ptq.export_onnx(experts, batches[0], tmp_path / "b.onnx").ok


def _one_code(graph):
    codes = next(t for t in graph.initializer if t.name == "2.weight_codes")
    codes.raw_data = bytes([codes.raw_data[0] ^ 1]) + codes.raw_data[1:]


def _block_size(graph):
    node = next(n for n in graph.node if n.name.startswith("2/DequantizeLinear"))
    next(a for a in node.attribute if a.name == "block_size").i = 20


def _operand(graph):
    next(n for n in graph.node if n.name.startswith("2/Identity")).op_type = "Tanh"


def _bias(graph):
    bias = next(t for t in graph.initializer if t.name == "2.bias")
    bias.raw_data = (np.frombuffer(bias.raw_data, np.float32) * np.float32(1.01)).tobytes()


@pytest.mark.parametrize("damage", [_one_code, _block_size, _operand, _bias])
def test_the_proof_blames_a_damaged_layer(tmp_path, damage):
    batches, path = models.mlp_batches(), tmp_path / "m.onnx"
    ptq.export_onnx(model := ptq.quantize(models.mlp(), batches, INT4), batches[0], path)
    damage((proto := onnx.load(path)).graph)
    onnx.save(proto, path)
    assert "2" in {r.name for r in ptq.verify(model, batches, path).layers if not r.ok}


@pytest.mark.parametrize(
    ("recipe", "target", "message"),
    [
        ("nvfp4", "onnxruntime", r"the format e2m1.*recipe int4"),
        ("mxfp8", "onnxruntime", "scales in e8m0"),
        ("fp8-block", "onnxruntime", "weight scales for tiles"),
        *(("int4", target, "the format int4") for target in ("iree", "migraphx", "tensorrt")),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, recipe, target, message):
    model, x = nn.Sequential(nn.Linear(128, 128)), torch.randn(8, 128)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_onnx(ptq.quantize(model, [x], recipe), x, tmp_path / "m.onnx", target)
