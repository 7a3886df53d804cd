import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import ptq
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx import writing
from ptq.layers import quant_layers
from tests import models

T = onnx.TensorProto
PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}


@pytest.mark.parametrize(
    ("target", "format", "stored"),
    [
        ("migraphx", "e4m3fnuz", T.FLOAT8E4M3FNUZ),
        ("migraphx", "e4m3fn", T.FLOAT8E4M3FNUZ),
        ("migraphx", "int8", T.INT8),
        ("tensorrt", "e4m3fn", T.FLOAT8E4M3FN),
        ("tensorrt", "int8", T.INT8),
    ],
)
@pytest.mark.filterwarnings("ignore:migraphx needs static shapes")
def test_each_target_gets_its_own_types_and_the_same_result(tmp_path, target, format, stored):
    recipe = models.recipe(format, "none", overrides=[{"match": "3", "inputs": PER_TOKEN}])
    model, path = ptq.quantize(models.cnn(), models.cnn_batches(), recipe), tmp_path / "m.onnx"
    x = 3 * torch.randn(4, 3, 8, 8)  # past the calibrated range, where 224 and 240 differ
    assert ptq.export_onnx(model, x, path, target).ok
    tensors = [t for t in onnx.load(path).graph.initializer if t.name.endswith(("codes", "point"))]
    assert {tensor.data_type for tensor in tensors} == {stored}
    assert ptq.evaluate(path, model, [x]).sqnr_db > 50


@pytest.mark.parametrize(
    ("target", "recipe", "message"),
    [
        ("tensorrt", models.recipe(), r"the format e4m3fnuz \(0, 2, 4\).*fp8-h100"),
        ("migraphx", models.recipe("e5m2"), "the format e5m2.*fp8-mi300"),
        ("migraphx", models.recipe(inputs={"format": "int8"}), "different formats"),
        (
            "tensorrt",
            models.recipe("e4m3fn", overrides=[{"match": "2", **models.settings("int8")}]),
            r"INT8 and FP8 in one graph \(2\)",
        ),
    ],
)
def test_what_a_target_cannot_run_is_refused_by_name(tmp_path, target, recipe, message):
    model = ptq.quantize(models.mlp(), models.mlp_batches(), recipe)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_onnx(model, torch.randn(2, 12), tmp_path / "m.onnx", target)
    assert not list(tmp_path.iterdir())


def test_a_rule_broken_in_the_finished_graph_is_found(tmp_path):
    model, path = ptq.quantize(models.mlp(), models.mlp_batches(), "int8"), tmp_path / "m.onnx"
    ptq.export_onnx(model, x := torch.randn(2, 12), path, "tensorrt")
    graph = onnx.load(path)
    zero = next(t for t in graph.graph.initializer if t.name == "2.input_zero_point")
    zero.CopyFrom(numpy_helper.from_array(np.array(128, np.uint8), zero.name))
    onnx.save(graph, path)
    failed = [r for r in ptq.verify(model, [x], path).layers if not r.ok and r.check == "target"]
    assert [(r.name, "no uint8" in r.detail) for r in failed] == [("2", True)]


def test_a_provider_has_to_exist_and_to_run_something(tmp_path):
    model, path = ptq.quantize(models.mlp(), models.mlp_batches()), tmp_path / "m.onnx"
    ptq.export_onnx(model, x := torch.randn(2, 12), path)
    assert ptq.verify(model, [x], path, provider="CPU").ok
    with pytest.raises(ptq.PtqError, match="no provider 'tpu'"):
        ptq.verify(model, [x], path, provider="tpu")
    if "AzureExecutionProvider" in onnxruntime.get_available_providers():  # it has no operators
        assert "whole graph to the CPU" in str(ptq.verify(model, [x], path, provider="azure"))


def test_weights_past_the_limit_get_a_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_BYTES", 100)
    model, path = ptq.quantize(models.mlp(), models.mlp_batches(), "int8"), tmp_path / "m.onnx"
    x = torch.randn(2, 12)
    assert ptq.export_onnx(model, x, path).ok
    assert sorted(p.name for p in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    data = tmp_path / "m.onnx.data"
    data.write_bytes(data.read_bytes()[::-1])
    assert not ptq.verify(model, [x], path).ok
    data.unlink()
    with pytest.raises(ptq.PtqError, match="missing or truncated"):
        ptq.verify(model, [x], path)


def test_every_layer_of_int8_onnxruntime_runs_on_an_integer_kernel(tmp_path):
    reference, batches, path = models.resnet(), models.image_batches(), tmp_path / "m.onnx"
    expected = models.output(reference, batches[0])
    model = ptq.quantize(reference, batches, "int8-onnxruntime")
    assert models.distance(models.output(model, batches[0]), expected) < 0.05
    ptq.export_onnx(model, batches[0], path)
    kinds = Counter(layer.geometry.op for layer in quant_layers(model).values())
    assert Session(Runtime(path), count=True).operators["QLinearConv"] == kinds["conv2d"]
    signed = [
        t for t in onnx.load(path).graph.initializer if t.data_type == T.INT8 and len(t.dims) == 4
    ]
    assert len(signed) == kinds["conv2d"] - 1, "every one but the first follows a Relu"
    louder = {"pixel_values": 3 * batches[0]["pixel_values"]}
    assert (verdict := ptq.verify(model, [louder], path)).ok, verdict


@pytest.mark.parametrize(("margin", "stored"), [(0, T.UINT8), (1, T.INT8)])
def test_weights_stay_signed_only_if_no_kernel_can_saturate(margin, stored, tmp_path):
    model, batches, path = models.llama(), models.token_batches(), tmp_path / "m.onnx"
    ptq.quantize(model, batches, {"extends": "int8-onnxruntime", "weights": {"margin": margin}})
    ptq.export_onnx(model, batches[0], path)
    weights = [t for t in onnx.load(path).graph.initializer if t.name.endswith("weight_codes")]
    assert {t.data_type for t in weights} == {stored}
    assert Session(Runtime(path), count=True).operators["MatMulIntegerToFloat"] == len(weights)


def test_convolutions_in_a_row_keep_their_own_scales(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)
    )
    ptq.quantize(
        model, models.cnn_batches(), models.recipe("int8", "none", quantize_conv_outputs=True)
    )
    model[0].output_scale *= 1.7
    assert ptq.export_onnx(model, torch.randn(2, 3, 8, 8), tmp_path / "m.onnx").ok


@pytest.mark.parametrize(("name", "recipe"), [("llama", "fp8-mi300"), ("gpt2", "int8")])
def test_a_decoder_with_past_generates_what_pytorch_does(tmp_path, name, recipe):
    model, path = getattr(models, name)(), tmp_path / "m.onnx"
    ptq.quantize(model, batches := models.token_batches(), recipe)
    verdict = ptq.export_onnx(model, batches[0], path, with_past=True)
    assert {"logits", "present.1.value"} <= {record.name for record in verdict.layers}
    assert [value.name for value in onnx.load(path).graph.input][:5] == [
        *("input_ids", "attention_mask", "position_ids"),
        *("past_key_values.0.key", "past_key_values.0.value"),
    ]
    left = models.tokenizer()(
        models.sentences(3), padding=True, padding_side="left", return_tensors="pt"
    )
    assert (verdict := ptq.verify(model, [left], path)).ok, verdict
    assert ptq.evaluate(path, model, batches).kl < 1e-4
    greedy = runpy.run_path(Path(__file__).parents[3] / "examples" / "generate_onnx.py")["greedy"]
    ids = torch.tensor([[5, 9, 20]])
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert list(greedy(path, [5, 9, 20], 6)) == model.generate(ids, **options)[0, 3:].tolist()


def test_only_a_decoder_has_a_past(tmp_path):
    model = ptq.quantize(models.bert(), batches := models.token_batches())
    with pytest.raises(ptq.PtqError, match="only a causal language model"):
        ptq.export_onnx(model, batches[0], tmp_path / "m.onnx", with_past=True)


class Residual(nn.Sequential):
    def forward(self, x):
        return self[1](x := self[0](x)) + x


@pytest.mark.parametrize("format", ["int8", "e4m3fnuz"])
def test_migraphx_gets_no_wrap_padding_and_no_quantizer_that_shares_its_input(format, tmp_path):
    convs = (nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode) for mode in ("circular", "zeros"))
    x, path = torch.randn(2, 4, 6, 6), tmp_path / "m.onnx"
    model = ptq.quantize(Residual(*convs), [x], models.recipe(format, "none"))
    ptq.export_onnx(model, x, path, "migraphx", shapes={"x": (2, 4, 6, 6)})
    proto = onnx.load(path)
    readers = Counter(name for node in proto.graph.node for name in node.input)
    quantizers = [node for node in proto.graph.node if node.op_type == "QuantizeLinear"]
    assert [readers[node.input[0]] for node in quantizers] == [1, 1]
    assert "Pad" not in {node.op_type for node in proto.graph.node}

    barrier = next(node for node in proto.graph.node if quantizers[1].input[0] in node.output)
    quantizers[1].input[0] = barrier.input[0]
    onnx.save(proto, path)
    assert "other readers" in str(ptq.verify(model, [x], path))
