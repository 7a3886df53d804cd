"""When a graph for IREE is in half precision around its layers. ONNX Runtime alone judges these."""

import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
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


class Joined(nn.Linear):
    def forward(self, x):
        return super().forward(torch.cat([x, x.float().sin()], dim=1).to(x.dtype))


def test_a_half_tensor_may_be_joined_to_a_float32_one(tmp_path):
    x = torch.randn(32, 12, dtype=torch.float16)
    model = nn.Sequential(Joined(24, 8), nn.Linear(8, 4)).half()
    ptq.quantize(model, [x], models.recipe(include="1"))
    assert ptq.export_onnx(model, x, tmp_path / "m.onnx").ok


def quantized(**keys):
    x = torch.randn(32, 12)
    return ptq.quantize(Offset(**keys), [x], models.recipe(quality={"min_cosine": 0.99})), x


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"gain": 1e4}, "end of float16's range"), ({"offset": 1e3}, "of the quality ceiling")],
)
def test_float16_needs_range_and_precision(keys, reason):
    model, x = quantized(**keys)
    assert reason in objection(model, half_twin(model, torch.float16), [as_batch(x)])


def test_float16_needs_room_under_the_ceiling():
    model, x = quantized()
    twin = half_twin(model, torch.float16)
    assert objection(model, twin, [as_batch(x)]) is None
    amend_record(model, distance={"cosine": 0.99})
    assert "on top of 100.0%" in objection(model, twin, [as_batch(x)])


@pytest.mark.filterwarnings("ignore:IREE was not run")
@pytest.mark.parametrize(
    ("case", "types"),
    [
        ("default", {TensorProto.FLOAT16}),
        ("large values", {TensorProto.BFLOAT16}),
        ("not wanted", set()),
        ("not proven", set()),
    ],
)
def test_inputs_and_outputs_keep_their_types(case, types, tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    if case == "not proven":  # the checks compare the graph with another model
        other, _ = quantized(gain=2.0)
        monkeypatch.setattr(stages, "half_twin", lambda _, dtype: half_twin(other, dtype))
    (model, x), path = quantized(gain=1e5 if case == "large values" else 1.0), tmp_path / "m.onnx"
    ptq.export_onnx(model, x, path, "iree", half=case != "not wanted")
    graph = onnx.load(path).graph
    ends = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert ends == {TensorProto.FLOAT}
    stored = {tensor.data_type for tensor in graph.initializer}
    assert stored & {TensorProto.FLOAT16, TensorProto.BFLOAT16} == types
    assert model.norm.weight.dtype == model(x).dtype == torch.float32
    assert ptq.verify(model, [x], path).ok


@pytest.mark.filterwarnings("ignore:IREE was not run")
def test_bfloat16_on_request_warns_of_its_cost_and_hides_no_wrong_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    (model, x), path = quantized(offset=8.0), tmp_path / "m.onnx"
    with pytest.raises(ptq.PtqError, match="for a float32 PyTorch model and iree"):
        ptq.export_onnx(model, x, path, half=torch.bfloat16)
    amend_record(model, distance={"cosine": 0.99})
    with pytest.warns(match="bfloat16 would take .* of the quality ceiling"):
        ptq.export_onnx(model, x, path, "iree", half=torch.bfloat16)
    assert 0.999 < ptq.evaluate(path, model, [x]).cosine < 1
    proto = onnx.load(path)
    (scales,) = (t for t in proto.graph.initializer if t.name == "layer.rescale")
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 1.02, scales.name))
    onnx.save(proto, path)
    assert "layer (range" in str(ptq.verify(model, [x], path))
