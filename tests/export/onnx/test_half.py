"""When a graph for IREE is in float16 around its layers. ONNX Runtime alone judges these."""

import onnx
import pytest
import torch
from torch import nn

import ptq
from ptq.execution.batches import as_batch
from ptq.export.onnx.checks import stages
from ptq.export.onnx.half import half_twin, objection
from ptq.export.onnx.iree import tools as iree_tools
from ptq.layers.records import amend_record
from tests import models


class Offset(nn.Module):
    """Adds a constant and takes it off again, which costs float16 its digits."""

    def __init__(self, offset=0.0, gain=1.0):
        super().__init__()
        self.layer, self.norm = nn.Linear(12, 16), nn.LayerNorm(16)
        self.offset, self.gain = offset, gain

    def forward(self, x):
        return (self.norm(self.layer(x)) + self.offset - self.offset) * self.gain


def quantized(**keys):
    x = torch.randn(32, 12)
    return ptq.quantize(Offset(**keys), [x], models.recipe(quality={"min_cosine": 0.99})), x


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"gain": 1e4}, "end of float16's range"), ({"offset": 1e3}, "of the quality ceiling")],
)
def test_float16_needs_range_and_precision(keys, reason):
    model, x = quantized(**keys)
    assert reason in objection(model, half_twin(model), [as_batch(x)])


def test_float16_needs_room_under_the_ceiling():
    model, x = quantized()
    assert objection(model, half_twin(model), [as_batch(x)]) is None
    amend_record(model, distance={"cosine": 0.99})
    assert "on top of 100.0%" in objection(model, half_twin(model), [as_batch(x)])


@pytest.mark.filterwarnings("ignore:IREE was not run")
@pytest.mark.parametrize("case", ["default", "not wanted", "not proven"])
def test_inputs_and_outputs_keep_their_types(case, tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    if case == "not proven":  # the checks compare the graph with another model
        monkeypatch.setattr(stages, "half_twin", lambda _: half_twin(quantized(gain=2.0)[0]))
    (model, x), path = quantized(), tmp_path / "m.onnx"
    ptq.export_onnx(model, x, path, "iree", half=case != "not wanted")
    graph = onnx.load(path).graph
    ends = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert ends == {onnx.TensorProto.FLOAT}
    has_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)
    assert has_half == (case == "default")
    assert model.norm.weight.dtype == model(x).dtype == torch.float32
    assert ptq.verify(model, [x], path).ok
