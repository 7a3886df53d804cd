"""Every check has to catch a planted fault, and blame the right layer."""

import copy
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from onnx import numpy_helper
from torch import nn

import ptq
from ptq.equivalence.verdict import Findings, relative_l2
from ptq.execution.batches import as_batch
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx.checks import decoded
from ptq.export.onnx.checks import stages as checks
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.probes.values import embedded_inputs
from ptq.numerics import schemes
from tests import models


@pytest.fixture(
    scope="module", params=[("mlp", "e4m3fnuz"), ("mlp", "int8"), ("resnet", "e4m3fnuz")], ids=str
)
def exported(request, tmp_path_factory):
    """A model, its data, its export, and the layer to break, which follows a Relu."""
    torch.manual_seed(0)
    name, format = request.param
    build, data = models.ZOO[name]
    model, layer = build(), "2"
    if name == "resnet":
        layer = "resnet.encoder.stages.1.layers.0.layer.1.convolution"
        conv = model.get_submodule(layer)
        conv.bias = nn.Parameter(torch.randn(conv.out_channels))
    batches, path = data(), tmp_path_factory.mktemp("export") / "m.onnx"
    ptq.export_onnx(ptq.quantize(model, batches, models.recipe(format)), batches[0], path)
    return model, batches[:1], path, layer


def failures(verdict):
    return {(record.name, record.check) for record in verdict.layers if not record.ok}


def change_tensor(graph, name, change):
    tensor = next(t for t in graph.initializer if t.name == name)
    tensor.CopyFrom(
        numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor).copy())), name)
    )


def node_of(graph, layer, op_type):
    return next(n for n in graph.node if n.op_type == op_type and n.name.startswith(f"{layer}/"))


def bypass(graph, dropped):
    for node in graph.node:
        node.input[:] = [
            dropped.input[0] if name == dropped.output[0] else name for name in node.input
        ]
    graph.node.remove(dropped)


def input_scale_off(graph, layer):
    change_tensor(graph, f"{layer}.input_scale", lambda scale: scale * np.float32(1.02))


def one_weight_scale_off(graph, layer):
    change_tensor(
        graph, f"{layer}.weight_scale", lambda s: np.concatenate([s[:1] * np.float32(1.02), s[1:]])
    )


def changed_weight_row(graph, layer):
    change_tensor(
        graph, f"{layer}.weight_codes", lambda codes: np.concatenate([codes[1:2], codes[1:]])
    )


def dropped_multiplier(graph, layer):
    bypass(graph, node_of(graph, layer, "Mul"))


def dropped_bias(graph, layer):
    if layer.endswith("convolution"):
        node_of(graph, layer, "Conv").input.pop()
    else:
        bypass(graph, node_of(graph, layer, "Add"))


def dropped_relu(graph, layer):
    source = node_of(graph, layer, "Mul").input[0]
    bypass(graph, next(n for n in graph.node if n.op_type == "Relu" and source in n.output))


def dropped_quantizer(graph, layer):
    bypass(graph, node_of(graph, layer, "DequantizeLinear"))
    bypass(graph, node_of(graph, layer, "QuantizeLinear"))


def test_a_correct_export_passes_every_check(exported):
    model, batches, path, _ = exported
    verdict = ptq.verify(model, batches, onnx=path)
    assert verdict.ok
    assert {record.check for record in verdict.layers} == {
        "codes",
        "qdq",
        "qop",
        "onnx",
        "target",
        "weights",
        "lockstep",
        "range",
        "deployed",
        "operators",
        "end-to-end",
    }
    assert all(r.tolerance == 1e-4 for r in verdict.layers if r.check in ("lockstep", "deployed"))


@pytest.mark.parametrize(
    "fault",
    [
        input_scale_off,
        one_weight_scale_off,
        changed_weight_row,
        dropped_multiplier,
        dropped_bias,
        dropped_relu,
        dropped_quantizer,
    ],
)
def test_a_fault_in_the_graph_is_caught_at_its_layer(exported, tmp_path, fault):
    model, batches, path, layer = exported
    broken = onnx.load(path)
    fault(broken.graph, layer)
    onnx.save(broken, tmp_path / "broken.onnx")
    verdict = ptq.verify(model, batches, onnx=tmp_path / "broken.onnx")
    assert not verdict.ok
    assert (layer, "lockstep") in failures(verdict)
    if fault is not dropped_quantizer:  # there, lockstep has no value to go on from
        assert {name for name, _ in failures(verdict)} == {layer}


def test_without_room_for_the_decoded_weights_the_verdict_is_the_same(exported, monkeypatch):
    model, batches, path, _ = exported
    graph, expected = Graph(path), ptq.verify(model, batches, onnx=path)
    assert len(decoded.decoded_weights(graph, Runtime(path))) >= len(graph.sites)
    monkeypatch.setattr(decoded, "free_bytes", lambda _: 0)
    assert not decoded.decoded_weights(graph, Runtime(path))
    assert ptq.verify(model, batches, onnx=path).layers == expected.layers


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1.0, 1e30])
@pytest.mark.parametrize("share", [0.0, 1e-6, 0.5])
def test_the_distance_is_that_of_float64_at_any_magnitude(size, share):
    expected = torch.randn(5000) * size
    found = expected * (1 + share * torch.randn(5000))
    exact = (found.double() - expected.double()).norm() / expected.double().norm()
    assert relative_l2(found, expected) == pytest.approx(exact.item(), rel=1e-5, abs=0)


def test_one_code_among_many_is_caught(exported):
    model, batches, path, layer = exported
    other = copy.deepcopy(model)
    other.get_submodule(layer).weight_codes.view(torch.uint8).view(-1)[0] ^= 1
    assert (layer, "weights") in failures(ptq.verify(other, batches, onnx=path))


@pytest.mark.parametrize("forward", ["qdq", "qop"])
def test_a_forward_that_is_slightly_off_is_caught(exported, forward):
    model, batches, _, name = exported
    model = copy.deepcopy(model)
    layer = model.get_submodule(name)
    right = getattr(layer, f"{forward}_forward")
    setattr(layer, f"{forward}_forward", lambda x: right(x) * 1.001)
    assert failures(ptq.verify(model, batches)) == {(name, forward)}


def test_wrong_rounding_is_caught_though_both_forwards_share_it(exported, monkeypatch):
    model, batches, _, layer = exported
    right = schemes.round_
    monkeypatch.setattr(schemes, "round_", lambda values, fmt: right(values * 0.99, fmt))
    assert (layer, "codes") in failures(ptq.verify(model, batches))


def optimizer_breaks(monkeypatch, fault, layer, untouched_only):
    """Plant a fault in optimized sessions only, as a bug in the runtime's optimizer would."""

    def session(runtime, graph=None, optimize=True, count=False):
        exposed = isinstance(graph, bytes)
        if optimize and not (exposed and untouched_only):
            proto = onnx.load_from_string(graph) if exposed else onnx.load(runtime.file)
            fault(proto.graph, layer)
            graph = proto.SerializeToString()
        return Session(runtime, graph, optimize, count)

    monkeypatch.setattr(checks, "Session", session)


def test_a_relu_that_the_optimizer_deletes_is_caught_at_its_layer(exported, monkeypatch):
    model, batches, path, layer = exported
    optimizer_breaks(monkeypatch, dropped_relu, layer, untouched_only=False)
    found = failures(ptq.verify(model, batches, onnx=path))
    assert {failure for failure in found if failure[1] != "end-to-end"} == {(layer, "deployed")}


def test_a_fault_that_exposure_hides_is_still_caught(exported, monkeypatch):
    model, batches, path, layer = exported
    optimizer_breaks(monkeypatch, dropped_relu, layer, untouched_only=True)
    assert {check for _, check in failures(ptq.verify(model, batches, onnx=path))} == {
        "operators",
        "end-to-end",
    }


def test_a_fusion_that_only_the_untouched_file_gets_is_reported():
    findings = Findings()
    checks._check_operators(Counter(MatMul=2), Counter(MatMul=1, QLinearMatMul=1), findings)
    assert "QLinearMatMul" in str(findings.verdict())


def test_files_that_cannot_be_checked_are_refused(exported, tmp_path):
    model, batches, path, _ = exported
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:999])
    untagged = onnx.load(path)
    for node in untagged.graph.node:
        del node.metadata_props[:]
    onnx.save(untagged, tmp_path / "untagged.onnx")
    for name, message in (
        ("none", "does not exist"),
        ("cut", "truncated"),
        ("untagged", "no nodes tagged"),
    ):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.verify(model, batches, onnx=tmp_path / f"{name}.onnx")
    with pytest.raises(ptq.PtqError, match="no data"):
        ptq.verify(model, [])


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_correct_layers_pass_in_any_dtype_even_on_a_long_constant_sum(format, dtype):
    model = nn.Sequential(nn.Linear(8192, 4), nn.Linear(4, 300)).to(dtype)
    nn.init.constant_(model[0].weight[0], 0.0123)
    x = torch.cat([torch.randn(8, 8192), torch.full((1, 8192), 0.7), torch.zeros(1, 8192)]).to(
        dtype
    )
    assert ptq.verify(ptq.quantize(model, [x], models.recipe(format, "none")), [x, x[8]]).ok


def test_a_table_of_positions_that_is_given_the_ids_does_not_limit_the_ids_tried():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = hf.BartConfig(vocab_size=5000, d_model=32, max_position_embeddings=40, **sizes)
    batch = as_batch(models.token_batches(1)[0])
    assert embedded_inputs(hf.BartModel(config).eval(), batch) == {"input_ids": 5000}
