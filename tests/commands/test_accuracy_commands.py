import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests import models
from tests.commands.refusals import assert_refused

pytestmark = pytest.mark.usefixtures("here")


def calibrate(cli, model, data, *more):
    result = cli("calibrate", "--model", model, "--data", data, "--samples", 8, "--out", "q", *more)
    assert result.code == 0, result.err


@pytest.mark.parametrize(("bad", "good"), [("0", "1"), ("Bad", " GOOD"), ("0.0", "1.0")])
def test_labels_are_indices_or_class_names(cli, folders, bad, good):
    calibrate(cli, folders.bert, folders.text)
    (text,) = models.sentences(1)
    Path("a.csv").write_text(f"text,Label\n{text},{bad}\n" + f"{text},{good}\n" * 3 + f"{text},\n")
    found = cli("eval", "q", "--data", "a.csv", "--json").json
    model = type(models.bert()).from_pretrained(folders.bert)
    answer = models.output(model, dict(models.tokenizer()([text], return_tensors="pt"))).argmax()
    assert (found["samples"], found["float_accuracy"]) == (5, 0.75 if answer else 0.25)


def test_an_unknown_label_or_label_column_is_refused(cli, folders):
    calibrate(cli, folders.bert, folders.text)
    Path("a.csv").write_text("text,label\nkab,great\n")
    assert_refused(cli("eval", "q", "--data", "a.csv"), "'great', which is neither")
    assert_refused(cli("eval", "q", "--data", "a.csv", "--label-column", "y"), "no column 'y'")


def test_images_are_labelled_by_metadata_or_by_subfolder(cli, folders):
    for label in range(4):
        Path(f"images/{label}").mkdir(parents=True)
        Image.fromarray(np.full((40, 40, 3), 90, np.uint8)).save(f"images/{label}/a.png")
    calibrate(cli, folders.resnet, "images")
    assert cli("eval", "q", "--data", "images", "--json").json["float_accuracy"] == 0.25
    Path("images/metadata.csv").write_text("file_name,label\n0/a.png,2\n1/a.png,2\n")
    found = cli("eval", "q", "--data", "images", "--json").json
    assert found["float_accuracy"] in (0, 1)
    assert "no row for" in found["warnings"][0]


def test_eval_checks_that_the_float_model_is_the_one_it_was(cli, folders):
    shutil.copytree(folders.llama, "llama")
    calibrate(cli, "llama", folders.text, "--seq-len", 16)
    command = ("eval", "q", "--data", folders.text, "--samples", 4)
    assert "Float perplexity" in cli(*command).out
    models.llama().save_pretrained("llama")
    assert_refused(cli(*command), "are not those that q was made from")
    assert cli(*command, "--model", folders.llama, "--json").json["warnings"] == []


def test_a_checkpoint_cannot_make_eval_run_code(cli, folders):
    calibrate(cli, folders.bert, folders.text)
    manifest = json.loads(Path("q/ptq.json").read_text())
    manifest["provenance"]["source"] = "net.py:build"
    Path("q/ptq.json").write_text(json.dumps(manifest))
    result = cli("eval", "q", "--data", folders.text)
    assert_refused(result, "Pass it with --model")
    assert "a model may print" not in result.err


def test_a_custom_model_with_labelled_tensors_and_its_onnx_file(cli):
    Path("seeded.py").write_text(
        "import net, torch\ndef build():\n    torch.manual_seed(1)\n    return net.build()"
    )
    save_file({"x": torch.randn(99, 6), "labels": torch.arange(99) % 3}, "xy.safetensors")
    calibrate(cli, "seeded.py:build", "xy.safetensors")
    assert cli("export", "q", "--model", "seeded.py:build", "--out", "q.onnx").code == 0
    command = ("eval", "q", "--data", "xy.safetensors", "--model", "seeded.py:build", "--json")
    in_torch, in_onnx = cli(*command).json, cli(*command, "--onnx", "q.onnx").json
    assert 0 < in_onnx["accuracy"] == in_torch["accuracy"]
    assert in_onnx["kl"] == pytest.approx(in_torch["kl"], rel=0.05)


@pytest.mark.parametrize(("kind", "budget"), [("llama", 5e-4), ("bert", 1e-5)])
def test_tune_writes_a_recipe_that_calibrate_reproduces(cli, folders, kind, budget):
    common = ("--model", getattr(folders, kind), "--data", folders.text, "--samples", 8)
    common += ("--seq-len", 16)
    tuned = cli("tune", *common, "--max-kl", budget, "--out", "tuned", "--json")
    assert (tuned.code, tuned.json["ok"]) == (0, True), tuned.err
    assert tuned.json["float_layers"]
    assert cli("calibrate", *common, "--recipe", tuned.json["recipe_file"], "--out", "q").code == 0
    first, second = (load_file(f"{folder}/ptq.safetensors") for folder in ("tuned", "q"))
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key].float(), second[key].float()) for key in first)


def test_an_unreachable_budget_exits_1(cli, folders):
    result = cli("tune", "--model", folders.llama, "--data", folders.text, "--max-kl", 0)
    assert result.code == 1
    assert "Budget NOT met. The closest result has KL" in result.out
