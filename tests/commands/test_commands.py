import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import ptq
from tests.commands.refusals import assert_refused

ROOT = Path(__file__).parents[2]


def test_calibrate_inspect_export_and_verify_a_language_model(cli, folders, here):
    shutil.copytree(folders.llama, "llama")
    result = cli(
        "calibrate",
        "--model",
        "llama",
        "--data",
        folders.text,
        "--samples",
        6,
        "--seq-len",
        16,
        "--json",
    )
    assert result.code == 0, result.err
    assert "Calibrating" in result.err
    summary, out = result.json, "out/llama-fp8-mi300"
    assert (summary["checkpoint"], summary["samples"], summary["tokens"]) == (out, 6, 96)
    assert (summary["layers_quantized"], summary["distance"]["samples"]) == (14, 16)
    assert [layer["name"] for layer in summary["skipped"]] == ["model.embed_tokens", "lm_head"]
    assert summary["weights_share"] == pytest.approx(15360 / (15360 + 2048))
    assert summary["quantized_bytes"] < summary["float_bytes"] / 2
    assert 0 < summary["distance"]["kl"] < 0.05
    shutil.rmtree("llama")

    assert "model.layers.1.mlp.down_proj" in cli("inspect", out).out
    wrote, matches, distance, release, *rest = cli(
        "export", out, "--out", "m.onnx"
    ).out.splitlines()
    assert "Wrote m.onnx" in wrote and "checks passed" in matches
    assert f"KL {summary['distance']['kl']:.3g}" in distance and "ONNX Runtime 1.32" in release
    assert all(line.startswith(("Input", "Runs only if", "SKIPPED")) for line in rest)
    verdict = cli(
        "verify", out, "--onnx", "m.onnx", "--data", folders.text, "--samples", 1, "--json"
    )
    assert (verdict.code, verdict.json["ok"]) == (0, True)
    assert {"name", "check", "error", "tolerance", "ok"} <= verdict.json["layers"][0].keys()


def test_a_custom_model_needs_its_function_and_a_wrong_export_exits_1(cli, here):
    calibrate = ("calibrate", "--data", "x.safetensors")
    assert "SQNR" in cli(*calibrate, "--model", "net.py:build", "--out", "a").out
    assert cli(*calibrate, "--model", "net:build", "--out", "b", "--json").json["samples"] == 128
    assert "net" not in (here / "a" / "ptq.json").read_text()
    assert_refused(cli("export", "a", "--out", "a.onnx"), "--model file.py:function")
    assert cli("export", "a", "--out", "a.onnx", "--model", "net.py:build").code == 0
    wrong = cli("verify", "b", "--onnx", "a.onnx", "--model", "net.py:build")
    assert wrong.code == 1
    assert "FAILED 0 (weights)" in wrong.out and "Worst error" in wrong.out


def test_images_and_less_data_than_asked_for(cli, folders, here):
    (here / "images").mkdir()
    for i, pixels in enumerate(
        np.random.default_rng(0).integers(0, 255, (10, 40, 50, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(f"images/{i}.png")
    result = cli("calibrate", "--model", folders.resnet, "--data", "images", "--out", "c", "--json")
    assert (result.json["samples"], result.json["distance"]["samples"]) == (8, 2)
    assert "has 10 samples" in result.json["warnings"][0]
    assert cli("verify", "c", "--data", "images").code == 0


def test_a_large_distance_is_a_failure(cli, here):
    clip = (
        "--set",
        "inputs.range=percentile",
        "--set",
        "inputs.percentile=50",
        "--set",
        "smoothing.alpha=none",
    )
    x = torch.randn(200, 6) ** 5
    save_file({"x": x}, "x.safetensors")
    result = cli("calibrate", "--model", "net.py:build", "--data", "x.safetensors", *clip)
    assert_refused(result, "too far from float", code=1)


def test_inspect_a_plan_and_list_recipes(cli, folders, here):
    plan = cli(
        "inspect",
        "--model",
        folders.bert,
        "--recipe",
        "int8",
        "--set",
        "exclude=classifier",
        "--json",
    ).json
    assert plan["layers_quantized"] == 13
    assert {layer["weights"]["format"] for layer in plan["layers"]} == {"int8"}
    assert {"fp8-mi300", "fp8-h100", "int8"} <= {
        r["name"] for r in cli("recipes", "--json").json["recipes"]
    }
    assert ptq.Recipe.load(yaml.safe_load(cli("recipes", "int8").out)) == ptq.Recipe.load("int8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"--model": "./missing"}, "'./missing' does not exist"),
        ({"--model": "gone.py:build"}, "gone.py does not exist"),
        ({"--model": "net.py:biuld"}, "Nearest: build"),
        ({"--model": "net.py:nothing"}, "returned NoneType"),
        ({"--model": "net.py"}, "is a file"),
        ({"--data": "missing.txt"}, "'missing.txt' does not exist"),
        ({"--data": "empty.txt"}, "file of tensors"),
        ({"--data": "none.safetensors"}, "is empty"),
        ({"--data": "nan.safetensors"}, "the input of 0 holds NaN"),
        ({"--recipe": "fp4"}, "neither a file nor built in"),
        ({"--set": "weights.fromat=int8"}, "nearest valid key is 'format'"),
        ({"--device": "abacus"}, "cannot use the device"),
        ({"--dtype": "int4"}, "--dtype is one of"),
        ({"--out": "."}, "will not replace"),
        ({"--out": "net.py/c"}, "cannot write"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(cli, here, changes, message):
    (here / "empty.txt").touch()
    save_file({"x": torch.zeros(0, 6)}, "none.safetensors")
    save_file({"x": torch.full((200, 6), torch.nan)}, "nan.safetensors")
    before = set(here.iterdir())
    options = {"--model": "net.py:build", "--data": "x.safetensors", "--out": "c"} | changes
    assert_refused(cli("calibrate", *(word for pair in options.items() for word in pair)), message)
    assert {path.name for path in set(here.iterdir()) - before} <= {"__pycache__"}


def test_a_model_with_weights_missing_is_not_given_random_ones(cli, folders, here):
    shutil.copytree(folders.bert, "bert")
    weights = load_file("bert/model.safetensors")
    save_file(
        {k: t for k, t in weights.items() if "classifier" not in k}, "bert/new", {"format": "pt"}
    )
    shutil.move("bert/new", "bert/model.safetensors")
    assert_refused(cli("inspect", "--model", "bert"), "no weights for classifier.bias")


REMOTE = """
import os, pathlib, transformers
pathlib.Path(os.environ["RAN"]).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(cli, folders, here, monkeypatch):
    monkeypatch.setenv("RAN", str(here / "ran"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(here / "modules"))
    shutil.copytree(folders.llama, "own")
    (here / "own" / "own_code.py").write_text(REMOTE)
    config = json.loads((here / "own" / "config.json").read_text())
    auto_map = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": auto_map}
    (here / "own" / "config.json").write_text(json.dumps(config))
    command = ("calibrate", "--model", "own", "--data", folders.text, "--samples", 2, "--out", "c")
    assert_refused(cli(*command), "--trust-remote-code")
    assert not (here / "ran").exists()
    assert cli(*command, "--trust-remote-code").code == 0
    assert (here / "ran").exists()
    shutil.rmtree("own")
    assert_refused(cli("verify", "c"), "--trust-remote-code")
    assert cli("verify", "c", "--trust-remote-code").code == 0


def test_ctrl_c_in_a_real_process(here):
    (here / "slow.py").write_text(
        "import time, torch\n"
        "class Slow(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        print('running', flush=True)\n"
        "        time.sleep(60)\n"
        "def build(): return Slow(torch.nn.Linear(6, 2))"
    )
    arguments = ["calibrate", "--model", "slow.py:build", "--data", "x.safetensors", "--out", "c"]
    with subprocess.Popen(
        [sys.executable, ROOT / "cli.py", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("running" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert rest.endswith("error: interrupted\n")
    assert "Traceback" not in rest
    assert not (here / "c").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["calibrate", "--help"], ["recipes", "int8"]])
def test_help_and_recipes_do_not_load_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ptq", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "onnx"}
    assert "<bool>" not in result.stdout
