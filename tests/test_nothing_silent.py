"""What was skipped or given up is said, and what is not finite is an error."""

from pathlib import Path

import pytest
import torch
from torch import nn

import ptq
from ptq.export.comfyui import writing as comfyui
from tests import models
from tests.commands.refusals import assert_refused

SEQUENTIAL = models.recipe("int8", weights={"rounding": "gptq", "sequential": True})


class Skipping(nn.Module):
    """Its last block needs the first one's output too, so they cannot run one at a time."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](first) + first)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        y = self.first(x).flatten()
        return self.second(y[y > 0][:, None].expand(-1, 12)) if len(x) > 1 else y


def test_blocks_that_do_not_chain_are_named():
    with pytest.warns(UserWarning, match="calibrated as one block"):
        ptq.quantize(Skipping(), models.mlp_batches(), models.recipe())


def test_a_dropped_drift_correction_is_named():
    batches = [torch.randn(512, 12) for _ in range(4)]
    with pytest.warns(UserWarning, match="second gets no drift correction"):
        ptq.quantize(Gated(), batches, SEQUENTIAL)
    with pytest.warns(UserWarning, match="no layer gets a drift correction"):
        ptq.quantize(models.mlp(), lambda model: model(batches[0]), SEQUENTIAL)


def test_skipped_checks_are_counted(tmp_path, monkeypatch):
    with pytest.raises(ptq.PtqError, match="cannot tell whether the quantized model is good"):
        ptq.quantize(Gated(), batches := models.mlp_batches(), "fp8-comfyui")
    model = ptq.quantize(Gated(), batches, {"extends": "fp8-comfyui", "quality": None})
    assert not ptq.verify(model, batches).skipped
    with pytest.warns(UserWarning, match="unchecked"):
        verdict = ptq.write_report(model, tmp_path / "r.html", [batches[0][:1]])
    assert "1 were skipped (1 qop: the data did not reach second)" in str(verdict)
    assert "1 skipped" in (tmp_path / "r.html").read_text()
    monkeypatch.setattr(comfyui, "find_spec", lambda _: None)
    with pytest.warns(UserWarning, match="not installed"):
        (skip,) = ptq.export_comfyui(model, tmp_path / "m.safetensors").skipped
    assert (skip.check, skip.count) == ("consumer", 2)


def test_the_command_shows_them(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(comfyui, "find_spec", lambda _: None)
    ptq.save(ptq.quantize(models.llama(), models.token_batches(1), "fp8-comfyui"), tmp_path / "q")
    result = cli("export", tmp_path / "q", "--format", "comfyui", "--out", tmp_path / "m.sft")
    assert "SKIPPED 14 (consumer): comfy-kitchen is not installed" in result.out


def test_outputs_that_are_not_finite_give_no_checkpoint(cli, folders, tmp_path):
    model = models.llama()
    nn.init.constant_(model.model.norm.weight, float("nan"))
    model.save_pretrained(tmp_path / "float")
    models.tokenizer().save_pretrained(tmp_path / "float")
    data = ("--data", folders.text, "--samples", 4, "--out", tmp_path / "q")
    assert_refused(cli("calibrate", "--model", tmp_path / "float", *data), "NaN or infinity", 1)
    assert not Path(tmp_path / "q").exists()


def test_a_selection_that_the_server_cannot_run_is_still_quantized():
    with pytest.warns(UserWarning, match="vLLM can run none"):
        recipe = {"extends": "fp8-vllm", "include": "*.up_proj"}
        model = ptq.quantize(models.llama(), models.token_batches(1), recipe)
    assert isinstance(model.model.layers[0].mlp.up_proj, ptq.QuantLinear)
