"""The target iree, judged by IREE's own compiler and CPU backend."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ptq
from ptq.export.onnx.iree import tools as iree_tools
from tests import models
from tests.commands.test_model_kinds import sdxl

needs_iree = pytest.mark.skipif(not iree_tools.is_installed(), reason="needs the extra .[iree]")
PER_TOKEN = {"inputs": {"granularity": "token", "scaling": "dynamic"}}


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded = nn.Conv2d(32, 32, 3, padding=1)
        self.wrapped = nn.Conv2d(32, 32, 3, padding=(1, 2), padding_mode="circular")
        self.grouped = nn.Conv2d(32, 64, 3, padding=1, groups=2, padding_mode="reflect")
        self.strided = nn.Conv2d(64, 32, 1, stride=2, bias=False)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, padding_mode="replicate")
        self.line = nn.Conv1d(32, 32, 3, padding=2, dilation=2)
        self.linear, self.per_token = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        x = self.strided(self.grouped(self.wrapped(self.padded(x).relu())).relu())
        x = self.line(self.depthwise(x).flatten(2)).transpose(1, 2)
        return self.per_token(nn.functional.relu6(self.linear(x)))


def on_iree(path, folder, **inputs):
    session = iree_tools.CpuSession(iree_tools.imported(path, folder), list(inputs), ["y"])
    return session.run(inputs)["y"]


@needs_iree
@pytest.mark.parametrize("format", ["e4m3fnuz", "e4m3fn", "int8"])
def test_every_kind_of_layer_reaches_matrix_instructions(format, tmp_path):
    overrides = [
        {"match": "per_token", **PER_TOKEN},
        {"match": "line", "quantize_conv_outputs": True},
    ]
    recipe = models.recipe(format, inputs={"shift": True}, overrides=overrides)
    x, path = torch.randn(1, 32, 16, 14), tmp_path / "m.onnx"
    model = ptq.quantize(EveryKind(), [x], recipe)
    verdict = ptq.export_onnx(model, x, path, "iree")
    assert {"lockstep", "iree", "iree-end-to-end"} <= {record.check for record in verdict.layers}
    assert verdict.iree.missed == {"depthwise": "a depthwise convolution is not a matrix product"}
    counts = verdict.iree.fp8_kernels, verdict.iree.int8_kernels
    used, unused = counts[::-1] if format == "int8" else counts
    assert 7 <= used < verdict.iree.kernels and not unused
    onnx.checker.check_model(path, full_check=True)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": 50 * x.numpy()})
    assert models.distance(torch.from_numpy(found), model(50 * x)) < 0.01


@needs_iree
@pytest.mark.parametrize("format", ["e4m3fnuz", "e4m3fn", "int8"])
def test_iree_rounds_and_saturates_every_value_as_ptq_does(format, tmp_path):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    recipe = models.recipe(format, "none", inputs={"power_of_two": True})
    ptq.quantize(model, [torch.ones(1, 1)], recipe)
    codes = np.arange(1, 33) / 32 * 2.0 ** np.arange(-11, 13)[:, None]  # ties, and past the range
    x = torch.tensor(np.stack([codes, -codes])).float().reshape(-1, 1) * model[0].input_scale
    ptq.export_onnx(model, x, tmp_path / "m.onnx", "iree")
    found = on_iree(tmp_path / "m.onnx", tmp_path, input=x)
    torch.testing.assert_close(found, model(x), rtol=1e-6, atol=0)


@needs_iree
def test_from_a_checkpoint_to_the_count_of_kernels(cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ("--data", folders.text, "--samples", 4, "--seq-len", 16)
    assert cli("calibrate", "--model", folders.llama, *data, "--out", "q").code == 0
    result = cli("export", "q", "--out", "m.onnx", "--target", "iree", "--shape", "input_ids=1,32")
    assert result.code == 0, result.err
    for line in ("attention_mask [1, 32]", "use FP8 matrix instructions", "14 of 14 quantized"):
        assert line in result.out
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    assert "not run" in cli("verify", "q", "--onnx", "m.onnx").out


@needs_iree
def test_an_sdxl_unet(tmp_path):
    extra = {"text_embeds": torch.randn(2, 16), "time_ids": torch.rand(2, 6) * 64}
    batch = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": torch.randn(2, 12, 64),
        "added_cond_kwargs": extra,
    }
    one_level = {"down_block_types": ("CrossAttnDownBlock2D",), "block_out_channels": (16,)}
    one_level["mid_block_type"] = None  # it repeats the down block's layers, at the same shapes
    whole = sdxl().unet
    unet = type(whole).from_config(whole.config, up_block_types=("UpBlock2D",), **one_level)
    model = ptq.quantize(unet, [batch], "fp8-mi300")
    compiled = ptq.export_onnx(model, batch, tmp_path / "m.onnx", "iree").iree
    assert len(compiled.missed) < compiled.layers / 2 and all(compiled.missed.values())


@needs_iree
def test_a_layer_that_misses_the_instructions_is_found_in_the_assembly(tmp_path):
    """A Relu on codes that are never negative keeps the Cast apart."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    x, path = torch.randn(64, 64), tmp_path / "m.onnx"
    assert not ptq.export_onnx(ptq.quantize(model, [x]), x, path, "iree").iree.missed
    proto = onnx.load(path)
    index, product = [(i, n) for i, n in enumerate(proto.graph.node) if n.op_type == "MatMul"][1]
    relu = onnx.helper.make_node("Relu", [product.input[0]], ["apart"])
    product.input[0] = "apart"
    proto.graph.node.insert(index, relu)
    onnx.save(proto, path)
    verdict = ptq.verify(model, [x], path)
    assert verdict.ok and list(verdict.iree.missed) == ["2"]


def test_without_the_extra_it_says_that_iree_was_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    model, path = ptq.quantize(models.mlp(), models.mlp_batches()), tmp_path / "m.onnx"
    with pytest.warns(match="IREE was not run"):
        verdict = ptq.export_onnx(model, x := torch.randn(5, 12), path, "iree")
    assert verdict.iree is None and not [r for r in verdict.layers if "iree" in r.check]
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [5, 12]

    proto = onnx.load(path)  # ONNX Runtime saturates by itself, so only the rule can see this
    clip = next(node for node in proto.graph.node if node.op_type == "Clip")
    clip.op_type, clip.input[:] = "Identity", clip.input[:1]
    onnx.save(proto, path)
    assert "needs a Clip" in str(ptq.verify(model, [x], path))


def test_other_formats_are_refused_by_name(tmp_path):
    model = ptq.quantize(models.mlp(), models.mlp_batches(), models.recipe("e5m2"))
    with pytest.raises(ptq.PtqError, match="IREE cannot represent the format e5m2"):
        ptq.export_onnx(model, torch.randn(5, 12), tmp_path / "m.onnx", "iree")
