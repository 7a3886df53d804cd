"""Repairs and the advice in refusals keep to what the target can export."""

import html
import re
import subprocess
import sys

import pytest
import torch
import yaml
from torch import nn

import ptq
from ptq.export.features import features_of
from ptq.outputs import EXPORTS
from ptq.targets import TARGETS, target_of
from ptq.targets.repairs import repairs
from tests import models
from tests.experts.mixtures import KINDS, mixture

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")


class Attention(nn.Module):
    """Its layers have the names of those that ComfyUI fuses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attn = nn.ModuleDict({n: nn.Linear(12, 12) for n in ("to_q", "to_k", "to_v")})
        self.rest = nn.Sequential(*(nn.Linear(12, 12) for _ in range(5)))
        self.attn.to_v.weight.data *= 30

    def forward(self, x):
        return {"logits": self.rest(sum(layer(x) for layer in self.attn.values())) + x}


def advice(model, tmp_path):
    """The recipe that the report suggests."""
    ptq.save(model, tmp_path / "q")
    ptq.write_report(model, tmp_path / "r.html")
    text = re.search("<pre>(extends.*?)</pre>", (tmp_path / "r.html").read_text(), re.S)[1]
    return yaml.safe_load(html.unescape(text)) | {"extends": str(tmp_path / "q" / "recipe.yaml")}


def test_the_records_need_no_torch():
    code = "import sys, ptq.targets.repairs; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_a_target_accepts_its_own_recipes(target):
    assert target.export in EXPORTS
    for name in target.recipes:
        recipe = ptq.Recipe.load(name, ["mix=none"])  # a mix is for a model of transformers
        model = ptq.quantize(nn.Sequential(nn.Linear(128, 128)), [torch.randn(80, 128)], recipe)
        assert features_of(model).keys() <= target.accepts


@pytest.mark.parametrize(
    ("name", "changes", "offered"),
    [
        ("fp8-comfyui", [], []),
        ("fp8-comfyui", ["weights.rounding=nearest"], ["gptq"]),
        ("fp8-vllm", [], ["dynamic"]),
        ("fp8-vllm", ["inputs.margin=1"], []),
        ("fp8-vllm-dynamic", [], []),
        ("int4", [], ["eight_bit"]),
        ("int8", [], ["gptq", "dynamic", "shift"]),
        ("fp8-mi300", [], ["gptq", "shift", "dynamic"]),
        ("fp8-mi300", ["inputs.align=false"], ["gptq", "shift", "dynamic", "align"]),
        ("gguf-q3_k_m", [], ["eight_bit"]),
    ],
)
def test_only_repairs_that_the_target_exports_are_offered(name, changes, offered):
    recipe = ptq.Recipe.load(name, changes)
    assert [r.name for r in repairs(recipe.weights, recipe.inputs, target_of(recipe))] == offered


def test_tune_for_comfyui_keeps_scales_static_and_siblings_together(tmp_path):
    batches = [torch.randn(16, 12) * torch.logspace(0, 3, 16)[:, None] / 100 for _ in range(8)]
    plain = ptq.quantize(Attention(), batches[:4], "fp8-comfyui")
    budget = ptq.evaluate(plain, Attention(), batches[4:]).kl / 2
    result = ptq.tune(model := Attention(), batches, "fp8-comfyui", max_kl=budget)
    assert result.float_layers and not result.dynamic_layers
    assert sum(name.startswith("attn.") for name in result.float_layers) in (0, 3)
    assert ptq.export_comfyui(model, tmp_path / "m.safetensors").ok


def test_the_reports_advice_still_exports_for_vllm(tmp_path):
    batches = models.token_batches()
    recipe = advice(ptq.quantize(models.llama(), batches, "fp8-vllm"), tmp_path)
    repaired = ptq.quantize(models.llama(), batches, recipe)
    assert ptq.export_compressed_tensors(repaired, tmp_path / "out").ok


def test_without_a_target_the_advice_keeps_the_exports_that_there_were(tmp_path):
    keys = {"extends": "fp8-comfyui", "server": None, "weights": {"rounding": "nearest"}}
    batches = [torch.randn(64, 12).sign()]  # these round exactly, so the weights cause the error
    model = ptq.quantize(nn.Sequential(nn.Linear(12, 8)), batches, keys)
    assert advice(model, tmp_path)["overrides"] == [{"match": "0", "weights": {"rounding": "gptq"}}]


def test_a_fault_in_the_cache_is_blamed_on_the_cache(tmp_path):
    batches = models.token_batches(1)
    model = ptq.quantize(models.llama(), batches, models.recipe(kv_cache="e4m3fn"))
    with pytest.raises(ptq.PtqError, match="`kv_cache: none`") as refusal:
        ptq.export_onnx(model, batches[0], tmp_path / "m.onnx")
    assert "int8" not in str(refusal.value)


def test_no_refusal_advises_the_recipe_in_use(tmp_path):
    model = ptq.quantize(mixture(next(iter(KINDS))), models.token_batches(), "fp8-mi300")
    with pytest.raises(ptq.PtqError, match=r"experts.*`exclude`") as refusal:
        ptq.export_quant_params(model, tmp_path / "out")
    assert "fp8-mi300" not in str(refusal.value)
    with pytest.raises(ptq.PtqError, match="Use the recipe fp8-comfyui"):
        ptq.export_comfyui(model, tmp_path / "m.safetensors")


def test_no_refusal_advises_the_server_in_use(tmp_path):
    recipe = {"extends": "fp8-vllm-dynamic", "include": "classifier"}
    model = ptq.quantize(models.bert(), models.token_batches(1), recipe)
    with pytest.raises(ptq.PtqError, match=r"a head in float.*`exclude`") as refusal:
        ptq.export_compressed_tensors(model, tmp_path / "out")
    assert "server" not in str(refusal.value)
