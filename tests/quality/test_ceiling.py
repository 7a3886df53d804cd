"""The defaults give a good model or fail. Distances are checked with plain torch, on new data."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ptq
from ptq.calibrate import per_block
from ptq.calibrate.walk import journal
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models
from tests.commands.refusals import assert_refused
from tests.commands.test_large_models import interrupted, ranks, saved, tensors
from tests.ranking import effects_of

FRAGILE = '''
import torch
def make(hidden=256):
    """The first layer subtracts two nearly equal inputs, which rounding makes equal."""
    torch.manual_seed(0)
    first = torch.nn.Linear(16, 8, bias=False)
    first.weight.data = torch.eye(8).repeat(1, 2) * torch.tensor([1.0, -1.0]).repeat_interleave(8)
    rest = torch.nn.Linear(8, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 24)
    return torch.nn.Sequential(first, *rest).eval()
def hopeless():
    return make(2)
'''
exec(FRAGILE, MAKERS := {})


def twins(count=256):
    return 300 * torch.randn(count, 8).repeat(1, 2) + torch.randn(count, 16)


def cosines(model, reference, x):
    return torch.cosine_similarity(models.output(model, x), models.output(reference, x))


@pytest.fixture
def fragile_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fragile.py").write_text(FRAGILE)
    save_file({"x": twins()}, "x.safetensors")
    return ("calibrate", "--data", "x.safetensors", "--out", "q", "--model")


@pytest.mark.parametrize("recipe", [None, "int8", "fp8-mi300-best"])
def test_one_layer_is_repaired_and_the_stored_recipe_reproduces_that(recipe):
    reference, batches, x = MAKERS["make"](), twins().split(32), twins()
    written = ptq.Recipe.load(recipe or "fp8-mi300", ["quality=none"])
    assert cosines(ptq.quantize(MAKERS["make"](), batches, written), reference, x).mean() < 0.9
    with pytest.warns(UserWarning, match="repaired.*went to float: 0"):
        model = ptq.quantize(copy.deepcopy(reference), batches, recipe)
    found = cosines(model, reference, x)
    assert found.mean() > 0.99 and found.min() > 0.95
    assert list(quant_layers(model)) == ["1", "3"]
    again = ptq.quantize(reference, batches, record_of(model).recipe)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["cnn", "llama", "resnet"])
def test_a_good_model_leaves_the_gate_as_it_came(name):
    make, batches = models.ZOO[name][0], models.ZOO[name][1](4)
    gated = make()
    plain = ptq.quantize(copy.deepcopy(gated), batches, {"extends": "int8", "quality": None})
    ptq.quantize(gated, batches, "int8")
    torch.testing.assert_close(gated.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert record_of(gated).distance and not record_of(plain).distance


@pytest.mark.parametrize("recipe", ["fp8-mi300", "int8-onnxruntime"])
def test_a_model_that_cannot_be_repaired_is_left_as_it_was(recipe):
    model, x = MAKERS["hopeless"](), twins()
    before = copy.deepcopy(model)
    with pytest.raises(ptq.VerificationError, match=r"half of the weights.*quality=none"):
        ptq.quantize(model, x.split(32), recipe)
    assert str(model) == str(before)
    assert torch.equal(models.output(model, x), models.output(before, x))
    assert quant_layers(ptq.quantize(model, x.split(32), models.recipe()))


def test_the_command_says_what_it_changed_or_writes_nothing(cli, fragile_command):
    failed = cli(*fragile_command, "fragile.py:hopeless")
    assert_refused(failed, "too far from float", code=1)
    assert sorted(path.name for path in Path().iterdir() if path.name != "__pycache__") == [
        "fragile.py",
        "x.safetensors",
    ]
    setting = failed.err.rpartition("--set ")[2].partition(",")[0]
    assert cli(*fragile_command, "fragile.py:hopeless", "--set", setting).code == 0
    said = cli(*fragile_command, "fragile.py:make", "--overwrite").out
    for words in ("As written", "1 layer, with 1.5% of the weights", "held-out", "Worst samples"):
        assert words in said
    assert ptq.Recipe.load("q/recipe.yaml").exclude == ("0",)


def test_held_out_data_decides_and_is_named():
    """Calibration sees none of the inputs that the first layer cannot take."""
    easy = torch.randn(256, 16).split(32)
    model = ptq.quantize(MAKERS["make"](), easy)
    assert len(quant_layers(model)) == 3
    assert record_of(model).distance["own_samples"] == record_of(model).distance["samples"]
    with pytest.warns(UserWarning, match="held-out samples"):
        model = ptq.quantize(MAKERS["make"](), easy, held_out=twins().split(32))
    assert "0" not in quant_layers(model)


def test_a_function_that_runs_the_model_is_measured_on_its_own_calls():
    x = twins()
    with pytest.warns(UserWarning, match="calibration's own"):
        model = ptq.quantize(MAKERS["make"](), lambda m: [m(part) for part in x.split(32)])
    assert cosines(model, MAKERS["make"](), twins()).mean() > 0.99


def test_samples_are_added_only_until_the_interval_decides():
    model, batches = nn.Sequential(nn.Linear(12, 16)), torch.randn(256, 12).split(64)
    held = torch.randn(512, 12).split(4)

    def measured(least):
        recipe = models.recipe(quality={"min_cosine": least})
        return record_of(ptq.quantize(copy.deepcopy(model), batches, recipe, held_out=held))

    clear = measured(0.5).distance
    assert clear["samples"] == 32
    assert measured(1 - 1.6 * (1 - clear["worst_cosine"]) / 5).distance["samples"] == 128


def test_a_repair_keeps_the_exports_that_the_recipe_had_unless_a_target_is_named(tmp_path):
    class Uneven(nn.Module):
        def __init__(self):
            super().__init__()
            self.uneven, self.rest = nn.Linear(16, 16, bias=False), nn.Linear(16, 64)

        def forward(self, x):
            size = torch.where(x[:, :1] > 1.5, 500.0, 1.0)
            return self.rest(self.uneven(x * size) / size)

    batches = torch.randn(512, 16).split(64)
    with pytest.warns(UserWarning, match="went to float"):
        model = ptq.quantize(Uneven(), batches, "int8")
    assert ptq.export_quant_params(model, tmp_path / "amd").ok
    with pytest.warns(UserWarning, match="dynamic"):
        model = ptq.quantize(Uneven(), batches, "int8", target="tensorrt")
    assert quant_layers(model)["uneven"].record.inputs.scaling == "dynamic"


@pytest.mark.parametrize(
    ("recipe", "most"),
    [("fp8-h100", 0.05), ({"weights": {"format": "int8"}}, 0.05), ("int4", 0.25), ("nvfp4", 0.5)],
)
def test_a_recipe_that_names_no_ceiling_gets_the_one_for_its_bits(recipe, most):
    assert ptq.Recipe.load(recipe).quality.max_kl == most
    partly = ptq.Recipe.load(recipe, ["quality.min_cosine=0.5"]).quality
    assert (partly.max_kl, partly.min_cosine) == (most, 0.5)


def test_the_ranking_follows_the_measured_harm_of_each_layer():
    """The last layer ignores the one with the largest error of its own."""

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(16, 8) for _ in range(3))

        def forward(self, x):
            inputs = x.masked_fill(x > 2.5, 40), x, x
            outputs = zip((0.003, 1, 3), self.parts, inputs, strict=True)
            return {"logits": sum(gain * part(own) for gain, part, own in outputs)}

    model, batches, plain = Branches(), torch.randn(2048, 16).split(512), models.recipe("int8")
    ranked = effects_of(model, batches, plain, batches)
    measured = {}
    for name in ranked:
        alone = ptq.quantize(copy.deepcopy(model), batches, plain | {"include": [name]})
        measured[name] = ptq.evaluate(alone, model, batches).kl
    total = sum(effect.total for effect in ranked.values())
    for name, kl in measured.items():
        share = ranked[name].total / total
        assert share == pytest.approx(kl / sum(measured.values()), rel=0.3, abs=2e-3)


def test_repairs_are_the_same_when_streaming_resuming_and_on_two_ranks(
    cli, folders, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = models.llama()
    model.model.layers[1].self_attn.o_proj.weight.data *= 6
    saved(model)
    command = ("calibrate", "--model", "model", "--data", folders.text, "--samples", 6)
    command += ("--seq-len", 24, "--json")
    plain = cli(*command, "--set", "quality=none", "--out", "plain").json["distance"]["kl"]
    command += ("--set", f"quality.max_kl={0.7 * plain}")
    whole = cli(*command, "--out", "whole").json
    assert whole["repairs"]["changes"] and whole["distance"]["kl"] <= 0.7 * plain

    monkeypatch.setattr(journal, "_WORTH_RESUMING", 0)
    streaming = (*command, "--low-memory", "--out", "q")
    interrupted(cli, monkeypatch, streaming, "write_result", 2)
    real, calls = per_block.calibrate_block, []
    monkeypatch.setattr(per_block, "calibrate_block", lambda *a: calls.append(None) or real(*a))
    assert cli(*streaming).json["resumed"] and calls
    assert tensors("q") == tensors("whole")

    first, second = ranks(2, *command, "--out", "two")
    assert (first[2], second) == (0, ("", "", 0)), first[1]
    assert json.loads(first[0])["repairs"]["moves"] == whole["repairs"]["moves"]


class Parts(nn.Module):
    """A large sound part and a small fragile one, with outputs of very different sizes."""

    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Sequential(nn.Linear(16, 2048)), MAKERS["make"]()

    def forward(self, x):
        return self.large(x), self.small(x)


@pytest.mark.parametrize("way", ["batches", "function", "held-out function", "inference mode"])
def test_a_large_part_or_output_does_not_hide_a_ruined_one(way):
    reference, x = Parts(), twins()

    def by_parts(model):
        return [(model.large(each), model.small(each)) for each in x.split(32)]

    model, held_out = copy.deepcopy(reference), by_parts if way.startswith("held") else None
    with pytest.warns(UserWarning, match="repaired"), torch.inference_mode(way == "inference mode"):
        batches = by_parts if way == "function" else x.clone().split(32)
        ptq.quantize(model, batches, held_out=held_out)
    assert cosines(model.small, reference.small, twins()).mean() > 0.99
    assert list(quant_layers(model)) == ["large.0", "small.1", "small.3"]


def test_a_generating_function_is_measured_on_its_prompts():
    model, batches = models.llama(), models.token_batches(4)

    def generating(each):
        return [each.generate(**batch, max_new_tokens=3) for batch in batches]

    kls = [
        record_of(ptq.quantize(copy.deepcopy(model), batches, held_out=held)).distance["kl"]
        for held in (batches, generating)
    ]
    assert kls[1] == pytest.approx(kls[0], rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_samples_near_a_decision_boundary_ask_for_no_repair():
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 2, bias=False))
    model[0].bias.data.zero_()
    model[2].weight.data[1] = -model[2].weight.data[0]
    reference, x = copy.deepcopy(model), torch.randn(512, 16)
    assert cosines(ptq.quantize(model, x.split(128)), reference, x).min() < 0
