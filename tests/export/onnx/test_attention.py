"""Quantized attention in ONNX graphs."""

import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import ptq
from tests import models
from tests.layers.test_attention import Attends, inputs, recipe


def checks_of(verdict, name):
    return {record.check for record in verdict.layers if record.name == name}


def test_both_operands_of_both_matmuls_come_from_fp8(tmp_path):
    model, path = ptq.quantize(Attends(), inputs(), recipe("e4m3fn")), tmp_path / "m.onnx"
    verdict = ptq.export_onnx(model, x := inputs(1)[0], path, "tensorrt")
    assert checks_of(verdict, "pv") >= {"lockstep", "range", "deployed"}
    nodes = onnx.load(path).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    operands = [[makers.get(name) for name in n.input] for n in nodes if n.op_type == "MatMul"]
    assert operands.count(["DequantizeLinear"] * 2) == 3  # with the layer
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {"x": x.numpy()})
    assert models.distance(torch.from_numpy(found), model(x)) < 1e-3

    # Damage to any of its scales or means is found.
    names = [t.name for t in onnx.load(path).graph.initializer]
    names = [n for n in names if n.endswith(("q_scale", "k_scale", "p_scale", "v_scale", "_mean"))]
    assert len(names) >= 4
    for name in names:
        graph = onnx.load(path)
        (tensor,) = (t for t in graph.graph.initializer if t.name == name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.02, name))
        onnx.save(graph, tmp_path / "damaged.onnx")
        assert not ptq.verify(model, [x], tmp_path / "damaged.onnx"), name


def test_a_decoder_with_grouped_heads_and_a_past(tmp_path):
    batches = models.token_batches()
    keys = {"extends": "int8-onnxruntime-fast", "attention": True, "quality": None}
    keys["include"] = "*.o_proj"
    model = ptq.quantize(models.llama(num_hidden_layers=1), batches, keys)
    verdict = ptq.export_onnx(model, batches[0], tmp_path / "m.onnx", with_past=True)
    assert checks_of(verdict, "model.layers.0.self_attn.qk") >= {"lockstep", "range", "deployed"}
    assert checks_of(verdict, "(cache)")


def test_tensorrt_refuses_what_it_has_no_type_for(tmp_path):
    x, path = inputs(1)[0], tmp_path / "m.onnx"
    for layers, attention, message in (
        ("e4m3fn", "e4m3fnuz", r"attention in e4m3fnuz.*`attention: e4m3fn`"),
        ("int8", "e4m3fn", "INT8 and FP8 in one graph"),
    ):
        model = ptq.quantize(Attends(), inputs(), models.recipe(layers, attention=attention))
        with pytest.raises(ptq.PtqError, match=message):
            ptq.export_onnx(model, x, path, "tensorrt")
