"""A target and a number of bits choose the recipe, or refuse it before any work."""

import shlex
from pathlib import Path

import pytest

import ptq
from ptq.targets import TARGETS
from ptq.targets.choosing import chosen_recipe
from tests import models
from tests.commands.refusals import assert_refused


@pytest.mark.parametrize(
    ("target", "bits", "formats"),
    [
        (None, None, ("e4m3fnuz", "e4m3fnuz")),
        (None, 4, ("int4", "none")),
        ("iree", None, ("e4m3fnuz", "e4m3fnuz")),
        ("tensorrt", 8, ("e4m3fn", "e4m3fn")),
        ("onnxruntime", None, ("int8", "int8")),
        ("vllm", None, ("e4m3fn", "e4m3fn")),
        ("vllm", 4, ("int4", "none")),
    ],
)
def test_the_formats_that_are_chosen(target, bits, formats):
    recipe = chosen_recipe(None, TARGETS.get(target), bits)
    assert (recipe.weights.format, recipe.inputs.format) == formats


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_target_takes_each_of_its_own_recipes(target):
    for name in target.recipes:
        assert chosen_recipe(name, target, None).weights == ptq.Recipe.load(name).weights


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recipe": "fp8-h100", "target": "vllm"}, "vLLM cannot represent"),
        ({"recipe": "fp8-mi300", "target": "tensorrt"}, "Its own recipe is fp8-h100"),
        ({"recipe": "int8-best", "target": "sharktank"}, "sharktank cannot represent"),
        ({"target": "iree", "bits": 4}, "no recipe in 4 bits"),
        ({"recipe": "int8", "bits": 4}, "have 8 bits"),
        ({"bits": 6}, "8 or 4"),
        ({"target": "abacus"}, "not one of"),
    ],
)
def test_a_refusal_comes_before_the_model_is_called(keys, message):
    model = models.mlp()
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(model, lambda _: pytest.fail("it was called"), **keys)


@pytest.mark.parametrize("choice", [("--target", "vllm"), ("--recipe", "fp8-vllm-dynamic")])
def test_calibrate_ends_with_a_command_that_works(cli, folders, tmp_path, monkeypatch, choice):
    monkeypatch.chdir(tmp_path)
    command = ("calibrate", "--model", folders.llama, "--data", folders.text, "--samples", 4)
    command += ("--seq-len", 16, "--out", "my model")
    assert_refused(cli(*command, "--target=vllm", "--recipe=fp8-h100"), "vLLM cannot represent")
    label, _, *following = shlex.split(cli(*command, *choice).out.splitlines()[-1])
    assert (label, cli(*following).code) == ("Next", 0)
    assert "compressed-tensors" in Path(following[-1], "config.json").read_text()


def test_one_targets_rules_leave_no_layer_in_float_for_another():
    model = ptq.quantize(models.mlp(), models.mlp_batches(), target="onnxruntime", bits=4)
    assert isinstance(model[0], ptq.QuantLinear)  # vLLM has no group that divides its 12 inputs


def test_recipes_are_listed_by_target(cli):
    lines = cli("recipes").out.splitlines()
    first = lines[lines.index("--target vllm") + 1]
    assert first.split()[:3] == ["fp8-vllm-dynamic", "8", "bits"]
