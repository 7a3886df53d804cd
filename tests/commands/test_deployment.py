import shutil
from pathlib import Path

from tests.commands.refusals import assert_refused


def test_export_for_vllm_with_cache_scales(cli, folders, here):
    shutil.copytree(folders.llama, "llama")
    data = ("--data", folders.text, "--samples", 4)
    cli("calibrate", "--model", "llama", *data, "--recipe", "fp8-vllm", "--out", "q")
    shutil.rmtree("llama")
    command = ("export", "q", "--format", "compressed-tensors", "--out", "vllm", "--kv-cache")
    assert_refused(cli(*command), "and --data")
    assert_refused(cli(*command, "--with-past"), "go with --format onnx")
    result = cli(*command, *data, "--json")
    assert result.code == 0, result.err
    assert "consumer" in {record["check"] for record in result.json["layers"]}
    assert Path("vllm/tokenizer.json").is_file()


def test_quant_params_go_out_come_back_and_export_to_onnx(cli, folders, here):
    cli("calibrate", "--model", folders.bert, "--data", folders.text, "--samples", 8, "--out", "q")
    assert cli("export", "q", "--format", "quant-params", "--out", "amd").code == 0
    assert cli("import", "amd", "--model", folders.bert, "--out", "back").code == 0
    exported = cli("export", "back", "--out", "m.onnx", "--target", "migraphx", "--json")
    assert (exported.json["ok"], exported.json["target"]) == (True, "migraphx")
    assert cli("eval", "back", "--data", folders.text, "--json").json["kl"] < 0.01
