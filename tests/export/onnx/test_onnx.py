import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ptq
from ptq.export.onnx.nodes import builder
from ptq.layers import quant_layers
from tests import models

TYPES = {
    "e4m3fnuz": onnx.TensorProto.FLOAT8E4M3FNUZ,
    "e4m3fn": onnx.TensorProto.FLOAT8E4M3FN,
    "e5m2": onnx.TensorProto.FLOAT8E5M2,
    "e5m2fnuz": onnx.TensorProto.FLOAT8E5M2FNUZ,
    "int8": onnx.TensorProto.UINT8,
}


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {k: t.numpy() for k, t in inputs.items()})[0])


def interface(values):
    return {
        v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values
    }


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("alpha", [0.5, "none"])
def test_standard_nodes_real_codes_and_the_right_result_with_default_options(
    tmp_path, format, alpha
):
    """Unsmoothed, this has a Relu before a Q, a Conv before a Q, and biases."""
    model, path = (
        ptq.quantize(models.cnn(), models.cnn_batches(), models.recipe(format, alpha)),
        tmp_path / "m.onnx",
    )
    assert ptq.export_onnx(model, torch.randn(1, 3, 8, 8), path).ok
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == 4
    assert [t.data_type for t in graph.initializer if t.name.endswith("codes")] == [
        TYPES[format]
    ] * 4
    assert (
        sum(len(t.raw_data) for t in graph.initializer if t.name.endswith("codes"))
        == 216 + 288 + 48 + 480
    )
    x = torch.randn(5, 3, 8, 8)
    assert models.distance(run(path, input=x), model(x)) < 1e-5
    assert [p.name for p in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("name", "recipe"), [("llama", "fp8-mi300"), ("gpt2", "int8"), ("bert", "fp8-h100")]
)
def test_text_models_have_named_inputs_and_dynamic_axes(tmp_path, name, recipe):
    model, path = (
        ptq.quantize(getattr(models, name)(), models.token_batches(), recipe),
        tmp_path / "m.onnx",
    )
    ptq.export_onnx(ptq.set_mode(model, "qop"), models.token_batches(size=1)[0], path)
    assert all(layer.qop for layer in quant_layers(model).values())
    graph = onnx.load(path).graph
    assert interface(graph.input) == {
        k: ["batch", "sequence"] for k in ("input_ids", "attention_mask")
    }
    assert interface(graph.output) == {
        "logits": ["batch", 2] if name == "bert" else ["batch", "sequence", 64]
    }
    assert b"site-packages" not in path.read_bytes()
    left = models.tokenizer()(
        models.sentences(5), padding=True, padding_side="left", return_tensors="pt"
    )
    longest, shortest = (models.token_batches(1, 1, length)[0] for length in (64, 1))
    assert ptq.verify(model, [left, longest, shortest], onnx=path).ok


class Odd(nn.Module):
    """Nested inputs and outputs, a constant argument, a layer used twice and one never used."""

    def __init__(self):
        super().__init__()
        self.twice, self.unused = nn.Linear(6, 6), nn.Linear(6, 2)
        self.reflect = nn.Conv2d(2, 4, 4, padding="same", padding_mode="reflect", groups=2)
        self.wrap = nn.Conv2d(
            4, 1, 3, stride=2, padding=(1, 2), dilation=(1, 2), padding_mode="circular"
        )
        self.single = nn.Conv2d(1, 2, (2, 3), padding="same", bias=False)

    def forward(self, x, extra, gain=1.0):
        self.unused(x)
        image = self.wrap(self.reflect(extra["image"]).relu()).relu()
        return {
            "x": self.twice(self.twice(x.to(self.twice.weight.dtype))) * gain,
            "maps": (image, self.single(image[0])),
        }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "recipe",
    [
        models.recipe(),
        models.recipe("int8", "none", weights={"granularity": "tensor"}),
        models.recipe("int8", inputs={"scaling": "dynamic", "granularity": "token"}),
        models.recipe(
            "e4m3fn", "none", inputs={"scaling": "dynamic", "power_of_two": True, "margin": 1}
        ),
        models.recipe(
            alpha="none", overrides=[{"match": "wrap", **models.settings("int8", "none")}]
        ),
    ],
    ids=["fp8", "per-tensor", "per-token", "dynamic", "mixed"],
)
def test_every_layer_option(tmp_path, recipe):
    batch = (torch.randn(3, 5, 6), {"image": torch.randn(3, 2, 9, 8)}, 2.0)
    model = ptq.quantize(Odd(), [batch], recipe)
    assert ptq.export_onnx(model, batch, tmp_path / "m.onnx").ok
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert interface(graph.input) == {
        "x": ["batch", "sequence", 6],
        "extra.image": ["extra.image_batch", 2, 9, 8],
    }
    assert list(interface(graph.output)) == ["x_output", "maps.0", "maps.1"]
    assert model.training


@pytest.mark.parametrize("dtype", ["torch.int8", "torch.float8_e4m3fnuz"])
def test_imported_layers_with_zero_points_output_scales_and_biases_off_the_grid(tmp_path, dtype):
    entry = {"input_scale": 0.05, "input_zp_dtype": dtype, "weight_scale": [0.01] * 4}
    if dtype == "torch.int8":
        entry["weight_zp"] = [5, -20, 0, 100]
    entries = [entry, entry | {"output_scale": 0.02}, entry]
    model = nn.Sequential(
        *(ptq.QuantConv2d.from_quant_param(nn.Conv2d(4, 4, 1), e) for e in entries)
    )
    assert ptq.export_onnx(model, torch.randn(2, 4, 6, 6), tmp_path / "m.onnx").ok


def test_float16_exports_and_bfloat16_is_refused_with_the_fix(tmp_path):
    model, x = ptq.quantize(models.mlp(), models.mlp_batches()), torch.randn(4, 12)
    assert ptq.export_onnx(model.half(), x.half(), tmp_path / "m.onnx").ok
    with pytest.raises(ptq.PtqError, match="--dtype float32"):
        ptq.export_onnx(model.bfloat16(), x.bfloat16(), tmp_path / "m.onnx")


def test_an_export_that_fails_its_checks_does_not_replace_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        builder.Nodes,
        "stored",
        lambda _, codes, *rest: (codes.flip(-1) if codes.dim() else codes, 1),
    )
    (tmp_path / "m.onnx").write_text("old")
    model = ptq.quantize(models.mlp(), models.mlp_batches(), "int8")
    with pytest.raises(ptq.VerificationError, match="was not written") as caught:
        ptq.export_onnx(model, torch.randn(4, 12), tmp_path / "m.onnx", overwrite=True)
    assert not caught.value.verdict.ok
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x) if x.sum() > 0 else -self[0](x)


def test_a_language_model_is_not_decomposed_and_a_change_in_place_is(tmp_path, monkeypatch):
    program, calls = torch.export.ExportedProgram, []
    decompose = program.run_decompositions
    monkeypatch.setattr(program, "run_decompositions", lambda *a: calls.append(1) or decompose(*a))
    in_place = nn.Sequential(nn.Linear(12, 8), nn.ReLU(inplace=True))
    for model, batches, count in (
        (models.llama(), models.token_batches(), 0),
        (in_place, models.mlp_batches(), 1),
    ):
        assert ptq.export_onnx(ptq.quantize(model, batches), batches[0], tmp_path / "m.onnx").ok
        assert len(calls) == count


def test_code_that_cannot_be_traced_gets_one_line(tmp_path):
    model = ptq.quantize(Branching(nn.Linear(12, 2)), models.mlp_batches())
    with pytest.raises(ptq.PtqError, match=r"^PyTorch cannot export[^\n]*$"):
        ptq.export_onnx(model, torch.randn(4, 12), tmp_path / "m.onnx")


def test_a_float16_network_passes_though_the_runtime_keeps_more_bits(tmp_path):
    batch = {"pixel_values": torch.randn(2, 3, 32, 32).half()}
    model = ptq.quantize(models.resnet().half(), [batch])
    assert ptq.export_onnx(model, batch, tmp_path / "m.onnx").ok
