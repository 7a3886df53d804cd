"""A graph has to route inputs that the example never showed, and the checks have to notice."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import ptq
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx.iree import tools as iree_tools
from tests import models
from tests.equivalence.test_faults import change_tensor, failures
from tests.experts.mixtures import mixture

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
EXPERTS = "block.experts"


class OneBlock(nn.Module):
    """GPT-OSS's mixture, with no attention to trace. Its router never chooses the last expert."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 32), nn.Linear(32, 8)
        self.block = mixture("GptOss", swiglu_limit=3.0).model.layers[0].mlp
        self.block.router.bias.data[3] = -100
        self.block.router.weight.data[1] = self.block.router.weight.data[0]  # always a tie

    def forward(self, input_ids, attention_mask):
        return self.head(self.block(self.embedding(input_ids))[0] * attention_mask[..., None])


def export(path, target="onnxruntime", **keys):
    torch.manual_seed(0)
    model, batches = OneBlock().eval(), models.token_batches(2, 4)
    ptq.quantize(model, batches, models.recipe("int8", expert_tokens="all", **keys))
    verdict = ptq.export_onnx(model, batches[0], path, target)
    return model, batches[:1], path, verdict


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """With one expert in float."""
    return export(tmp_path_factory.mktemp("export") / "m.onnx", exclude="*.experts.2.*")


def verified_after(change, exported, tmp_path):
    model, batches, path, _ = exported
    proto = onnx.load(path)
    change(proto.graph)
    onnx.save(proto, tmp_path / "changed.onnx")
    return ptq.verify(model, batches, onnx=tmp_path / "changed.onnx")


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def insert(graph, reader, position, op_type, constant):
    """Pass one input of the node `reader` through an operator with a constant."""
    graph.initializer.append(numpy_helper.from_array(np.asarray(constant), "planted"))
    node = helper.make_node(op_type, [reader.input[position], "planted"], ["changed"])
    reader.input[position] = "changed"
    graph.node.insert(list(graph.node).index(reader), node)


def nodes_of(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def test_every_check_covers_the_expert_that_nothing_reaches(exported):
    *_, path, verdict = exported
    checks = {record.check for record in verdict.layers if record.name == f"{EXPERTS}.3.down_proj"}
    assert checks == {"codes", "qdq", "qop", "weights", "range", "experts"}
    assert {"NonZero", "ScatterND"} <= operators(path)


@pytest.mark.parametrize("nudge", [1e-6, -1e-6])
def test_a_tie_may_go_either_way(exported, tmp_path, nudge):
    def change(graph):
        insert(graph, nodes_of(graph, "TopK")[0], 0, "Add", np.float32([nudge, 0, 0, 0]))

    assert (verdict := verified_after(change, exported, tmp_path)).ok, verdict


def router_prefers_an_expert(graph):
    insert(graph, nodes_of(graph, "TopK")[0], 0, "Add", np.float32([0, 0, 0.3, 0]))


def idle_expert_gets_the_tokens_of_another(graph):
    first, *_, last = nodes_of(graph, "NonZero")
    last.input[0] = first.input[0]


def idle_expert_is_dropped(graph):
    insert(graph, nodes_of(graph, "ScatterND")[-1], 2, "Mul", np.float32(0))


def idle_expert_has_no_clamp(graph):
    (*_, last) = (n for n in graph.node if n.op_type == "Clip" and "experts" not in n.name)
    last.op_type = "Identity"
    del last.input[1:]


def idle_expert_has_a_wrong_scale(graph):
    change_tensor(graph, f"{EXPERTS}.3.down_proj.input_scale", lambda s: s * np.float32(1.02))


def float_expert_has_a_wrong_bias(graph):
    change_tensor(graph, f"model.{EXPERTS}.2.down_proj.bias", lambda b: b * np.float32(1.00001))


@pytest.mark.parametrize(
    ("damage", "name", "check"),
    [
        (router_prefers_an_expert, EXPERTS, "lockstep"),
        (idle_expert_gets_the_tokens_of_another, EXPERTS, "experts"),
        (idle_expert_is_dropped, EXPERTS, "experts"),
        (idle_expert_has_no_clamp, f"{EXPERTS}.3.down_proj", "experts"),
        (idle_expert_has_a_wrong_scale, f"{EXPERTS}.3.down_proj", "range"),
        (float_expert_has_a_wrong_bias, f"{EXPERTS}.2.down_proj.bias", "weights"),
    ],
)
def test_damage_is_caught(exported, tmp_path, damage, name, check):
    assert (name, check) in failures(verified_after(damage, exported, tmp_path))


def test_the_dense_form_keeps_a_dynamic_scale_to_the_experts_own_tokens(tmp_path):
    dynamic = {"scaling": "dynamic", "granularity": "tensor"}
    export(tmp_path / "m.onnx", "tensorrt", inputs=dynamic)
    assert "NonZero" not in operators(tmp_path / "m.onnx")


def test_an_experts_rows_are_found_in_the_tiles_for_iree(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    verdict = export(tmp_path / "m.onnx", "iree")[-1]
    assert verdict.ok and "experts" in {record.check for record in verdict.layers}


def test_experts_left_in_float_are_checked_and_stay_stacked(tmp_path):
    found = export(tmp_path / "m.onnx", exclude="*.experts.*")
    assert found[0].block.experts.gate_up_proj.dim() == 3
    assert (EXPERTS, "experts") in failures(verified_after(idle_expert_is_dropped, found, tmp_path))


def test_a_whole_model_routes_other_inputs_than_its_example(tmp_path):
    """Llama 4 has presorted experts, and rotates with complex numbers."""
    model, example = mixture("Llama4"), {"input_ids": torch.full((1, 8), 5)}
    ptq.quantize(model, models.token_batches(2, 4), {"extends": "int8", "expert_tokens": "all"})
    ptq.export_onnx(model, example, tmp_path / "m.onnx")
    session = Session(Runtime(tmp_path / "m.onnx"))
    for shape in ((1, 1), (5, 33)):
        batch = {"input_ids": torch.randint(4, 64, shape)}
        assert models.distance(session.run(batch)["logits"], models.output(model, batch)) < 0.02
