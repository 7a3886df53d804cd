"""`eval --exported` and `verify --exported`."""

import json

import pytest
from safetensors.torch import load_file, save_file

import ptq
from tests import models
from tests.experts.mixtures import mixture
from tests.export.compressed_tensors.folders import config_of, published


@pytest.fixture
def shipped(cli, folders, tmp_path):
    def ship(model, recipe, *flags):
        model = published(model, tmp_path / "float")
        ptq.save(ptq.quantize(model, models.token_batches(), recipe), tmp_path / "q")
        result = cli("export", q, "--format", "compressed-tensors", "--out", out, *flags)
        assert result.code == 0, result.err
        return q, out

    q, out = tmp_path / "q", tmp_path / "out"
    return ship


def scaled(folder, ending, factor):
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    key = next(key for key in tensors if key.endswith(ending))
    save_file(tensors | {key: tensors[key] * factor}, folder / "model.safetensors")


def test_eval_measures_the_folder_and_not_the_checkpoint(cli, folders, shipped):
    q, out = shipped(models.llama(), "fp8-vllm")

    def kl(*flags):
        return cli("eval", q, "--data", folders.text, "--seq-len", 16, "--json", *flags).json["kl"]

    assert kl("--exported", out) == pytest.approx(kl(), rel=0.02)
    scaled(out, "down_proj.weight_scale", 3)
    assert kl("--exported", out) > 3 * kl()


@pytest.mark.parametrize("recipe", ["fp8-vllm-dynamic", "int8-vllm"])
def test_experts_are_evaluated_with_a_warning_and_each_is_verified(cli, folders, shipped, recipe):
    q, out = shipped(mixture("Mixtral"), recipe)
    result = cli("eval", q, "--data", folders.text, "--seq-len", 16, "--exported", out, "--json")
    assert "leaves the inputs of experts in float" in result.err
    assert 0 < result.json["kl"] < 0.02
    assert cli("verify", q, "--exported", out).code == 0
    config = config_of(out)
    for group in config["quantization_config"]["config_groups"].values():
        if group["targets"] != ["Linear"]:
            group["input_activations"] = None
    (out / "config.json").write_text(json.dumps(config))
    result = cli("verify", q, "--exported", out)
    assert result.code == 1 and "FAILED config.json" in result.out
    assert recipe == "int8-vllm" or "FAILED model.layers.0.mlp.experts.3.down_proj" in result.out


@pytest.mark.parametrize(
    ("key", "value"), [("rms_norm_eps", 0.01), ("hidden_act", "gelu"), ("num_hidden_layers", 1)]
)
def test_verify_catches_a_config_that_computes_something_else(cli, shipped, key, value):
    q, out = shipped(models.llama(), "fp8-vllm-dynamic")
    assert f"and {out} agree" in cli("verify", q, "--exported", out).out
    (out / "config.json").write_text(json.dumps(config_of(out) | {key: value}))
    assert cli("verify", q, "--exported", out).code == 1


def test_verify_catches_a_changed_tensor_and_takes_added_cache_scales(cli, folders, shipped):
    data = ("--data", folders.text, "--seq-len", 16, "--samples", 4)
    q, out = shipped(models.llama(), "fp8-vllm", "--kv-cache", *data)
    assert cli("verify", q, "--exported", out).code == 0
    scaled(out, "model.norm.weight", 1.01)
    result = cli("verify", q, "--exported", out)
    assert result.code == 1 and "FAILED model.norm" in result.out


def test_what_is_no_export_is_refused_before_any_work(cli, folders, tmp_path):
    for path, message in ((folders.llama, "neither"), (folders.text, "--onnx")):
        result = cli("verify", tmp_path / "missing", "--exported", path)
        assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    ("flags", "dtype"), [((), "bfloat16"), (("--dtype", "float32"), "float32")]
)
def test_the_dtype_is_the_sources_unless_another_is_asked_for(cli, shipped, flags, dtype):
    q, out = shipped(models.llama(num_hidden_layers=1), "fp8-vllm-dynamic", *flags)
    assert config_of(out)["dtype"] == dtype
    assert str(load_file(out / "model.safetensors")["model.norm.weight"].dtype) == f"torch.{dtype}"
    assert cli("verify", q, "--exported", out).code == 0
