"""No command overwrites one of its own inputs, and it refuses before any work."""

import shutil
from pathlib import Path

import pytest

import ptq
from tests.commands.refusals import assert_refused

DATA = ("--data", "text.txt", "--samples", 4, "--seq-len", 16)


@pytest.fixture
def inputs(cli, folders, here):
    shutil.copytree(folders.llama, "float")
    shutil.copy(folders.text, "text.txt")
    assert (
        cli("calibrate", "--model", "float", *DATA, "--recipe", "fp8-comfyui", "--out", "q").code
        == 0
    )
    Path("link.onnx").symlink_to("float/model.safetensors")
    Path("m.onnx").write_text("a graph")
    Path("big.onnx.data").symlink_to("text.txt")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_output_that_is_an_input_is_refused_before_any_work(cli, inputs):
    assert cli("export", "q", "--format", "quant-params", "--out", "amd").code == 0
    before = contents()
    for command in (
        ("export", "q", "--format", "comfyui", "--out", "float/model.safetensors"),
        ("export", "q", "--out", "float/../float/config.json"),
        ("export", "q", "--out", "link.onnx"),
        ("export", "q", "--out", "q/ptq.safetensors"),
        ("export", "q", *DATA, "--out", "text.txt"),
        ("export", "q", *DATA, "--out", "big.onnx"),
        ("export", "q", "--model", "net.py:build", "--out", "net.py"),
        ("export", "q", "--format", "compressed-tensors", "--out", "float"),
        ("export", "q", "--format", "compressed-tensors", "--out", "q"),
        ("export", "q", "--format", "quant-params", "--data", "amd/config.json", "--out", "amd"),
        ("report", "q", "--out", "float/tokenizer.json"),
        ("report", "q", *DATA, "--out", "text.txt"),
        ("report", "q", "--onnx", "m.onnx", "--out", "m.onnx"),
        ("calibrate", "--model", "float", "--data", "q/tokenizer.json", "--out", "q"),
        ("tune", "--model", "float", "--data", "q/tokenizer.json", "--max-kl", 1, "--out", "q"),
        ("finetune", "q", "--data", "q/tokenizer.json", "--out", "q"),
    ):
        result = cli(*command)
        assert_refused(result, "one of the inputs")
        assert "Loading" not in result.err, command
    assert contents() == before


def test_the_functions_refuse_too(inputs):
    model, before = ptq.load("q"), contents()
    for write in (ptq.export_comfyui, ptq.write_report):
        with pytest.raises(ptq.PtqError, match="one of the inputs"):
            write(model, "float/model.safetensors")
    with pytest.raises(ptq.PtqError, match="take it for that folder's model"):
        ptq.export_comfyui(model, "q/model.safetensors")
    assert contents() == before


def test_an_earlier_output_beside_the_inputs_may_be_replaced(cli, inputs):
    for _ in range(2):
        assert cli("export", "q", "--format", "comfyui", "--out", "float/fp8.safetensors").code == 0
        assert cli("report", "q", "--out", "float/report.html").code == 0
    assert cli("finetune", "q", *DATA, "--train-steps", 1, "--out", "q").code == 0
