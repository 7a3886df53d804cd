import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import ptq
from ptq.commands import export
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.releases import oldest_release
from ptq.layers.records import amend_record
from ptq.recipe import Recipe
from ptq.targets import TARGETS
from tests.commands.refusals import assert_refused


def test_export_for_vllm_with_cache_scales(cli, folders, here):
    shutil.copytree(folders.llama, "llama")
    data = ("--data", folders.text, "--samples", 4)
    cli("calibrate", "--model", "llama", *data, "--recipe", "fp8-vllm", "--out", "q")
    shutil.rmtree("llama")
    assert_refused(cli("export", "q", "--out", "m.zip"), "the onnx output")  # `server` is no target
    command = ("export", "q", "--target", "vllm", "--out", "vllm", "--kv-cache")
    assert_refused(cli(*command), "and --data")
    assert_refused(cli(*command, "--with-past"), "go with --format onnx")
    result = cli(*command, *data, "--json")
    assert result.code == 0, result.err
    assert "consumer" in {record["check"] for record in result.json["layers"]}
    assert "when the checkpoint was made, before --kv-cache: KL" in export.text(result.json)
    assert Path("vllm/tokenizer.json").is_file()


def saved(name, dtype, **record):
    """A checkpoint of the model that net.py builds."""
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)).to(dtype)
    ptq.quantize(model, [torch.randn(32, 6).to(dtype)], Recipe.load("fp8-h100", ["quality=none"]))
    amend_record(model, **record)
    ptq.save(model, name)


def test_an_export_is_for_the_checkpoints_target_unless_a_flag_says_otherwise(cli, here):
    run = partial(cli, "export", "--model", "net.py:build")
    figures = {"samples": 12, "own_samples": 4, "sqnr_db": 31.26, "cosine": 0.9991}
    saved("q", torch.bfloat16, target="tensorrt", distance=figures)
    result = run("q", "--out", "m.onnx")
    assert Graph(Path("m.onnx")).target.name == "tensorrt"
    assert result.out.splitlines()[2:4] == [
        "From float, when the checkpoint was made: SQNR 31.3 dB, cosine 0.9991, on 8 held-out "
        "samples and 4 of calibration's own.",
        "It follows the rules of TensorRT 9.0, as read in its source or manual. "
        "Older releases may not load it.",
    ]
    other = run("q", "--target", "sharktank", "--out", "amd", "--json").json
    assert (other["target"], other["distance"]) == ("sharktank", figures)
    assert Path("amd/quant_params.json").is_file()

    saved("plain", torch.float32, target="vllm", distance=None)
    result = run("plain", "--format", "onnx", "--out", "m.onnx")
    assert "not measured. To measure it: ptq eval plain --data" in result.out
    assert "It loads in ONNX Runtime 1.22 and later." in result.out
    for flags, message in (
        (("--with-past",), "go with --format onnx, and this export is compressed-tensors"),
        (("--target", "vllm", "--format", "onnx"), "--target vllm reads compressed-tensors"),
        (("--target", "iree", "--format", "optimum"), "--format optimum is for onnxruntime"),
        (("--target", "vlm"), "not one of: onnxruntime"),
    ):
        assert_refused(run("plain", "--out", "other", *flags), message)


@pytest.mark.parametrize(
    ("format", "named", "own", "expected"),
    [
        (None, None, None, ("onnx", "onnxruntime")),
        (None, None, "comfyui", ("comfyui", "comfyui")),
        (None, "vllm", "iree", ("compressed-tensors", "vllm")),
        ("onnx", None, "iree", ("onnx", "iree")),
        ("optimum", None, "iree", ("optimum", "onnxruntime")),
        ("optimum", "onnxruntime", None, ("optimum", "onnxruntime")),
        ("quant-params", None, "a later release's", ("quant-params", "sharktank")),
    ],
)
def test_flags_win_over_the_checkpoints_target(format, named, own, expected):
    format, target = export._destination(format, named, own)
    assert (format, target.name) == expected


def test_every_target_names_a_release_or_finds_one_for_each_file():
    assert [name for name, target in TARGETS.items() if not target.release] == ["onnxruntime"]


@pytest.mark.parametrize(
    ("recipe", "changes", "shape", "release"),
    [
        ("int8", [], (4, 16), "1.18"),
        ("int4", ["server=none", "weights.group_size=16"], (4, 16), "1.19"),
        ("int8-onnxruntime-fast", [], (4, 16), "1.19"),
        ("fp8-h100", [], (4, 3, 16), "1.32"),
    ],
)
def test_the_oldest_onnxruntime_is_the_one_found_with_its_wheels(
    recipe, changes, shape, release, tmp_path
):
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(shape)
    ptq.quantize(model, [x], Recipe.load(recipe, ["quality=none", *changes]))
    ptq.export_onnx(model, x, tmp_path / "m.onnx")
    assert oldest_release(tmp_path / "m.onnx") == release


def test_quant_params_go_out_come_back_and_export_to_onnx(cli, folders, here):
    cli("calibrate", "--model", folders.bert, "--data", folders.text, "--samples", 8, "--out", "q")
    assert cli("export", "q", "--format", "quant-params", "--out", "amd").code == 0
    assert cli("import", "amd", "--model", folders.bert, "--out", "back").code == 0
    exported = cli("export", "back", "--out", "m.onnx", "--target", "migraphx", "--json")
    assert (exported.json["ok"], exported.json["target"]) == (True, "migraphx")
    assert cli("eval", "back", "--data", folders.text, "--json").json["kl"] < 0.01
