"""An export has what its source had, with the checkpoint's values."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptq
from ptq.layers import quant_layers
from ptq.outputs import RECORD
from tests import models
from tests.export.compressed_tensors.folders import config_of, loaded, published, stored
from tests.test_architectures import build


def exported(model, folder, recipe="fp8-vllm-dynamic"):
    ptq.quantize(model, models.token_batches(), recipe)
    ptq.export_compressed_tensors(model, folder)
    return stored(folder)


def with_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({k: t.clone() for k, t in load_file(path).items()}), path, {"format": "pt"})


# An RMS norm and a bias on the values; a norm that adds one; a norm with a bias.
@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "GemmaForCausalLM", "OPTForCausalLM"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_folds_are_exact_in_the_published_dtype(tmp_path, name, dtype):
    model = published(build(name), tmp_path / "float", dtype)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    recipe = {"extends": "int8-vllm", "smoothing": {"alpha": 0.5}}
    export = exported(model, tmp_path / "out", recipe | {"weights": {"limit_pairs": False}})
    floats = {k: t for k, t in export.items() if t.is_floating_point() and "scale" not in k}
    assert {tensor.dtype for tensor in floats.values()} == {dtype}
    assert all(torch.equal(tensor.float(), model.state_dict()[k]) for k, tensor in floats.items())
    assert config_of(tmp_path / "out")["dtype"] == str(dtype).removeprefix("torch.")

    # The norm's change is the inverse of the weight's, to far better than the dtype's precision.
    name, layer = next((n, m) for n, m in quant_layers(model).items() if n.endswith("q_proj"))
    norm, one = f"{layer.record.statistics.folded_into}.weight", "Gemma" in type(model).__name__
    mul = (floats[norm].float() + one) / (before[norm] + one)
    assert not torch.allclose(mul, torch.ones(()))
    columns = (before[f"{name}.weight"] / mul).abs().amax(dim=1)
    torch.testing.assert_close(layer.weight_scale * 127, columns, rtol=1e-5, atol=0)


def test_a_tensor_that_the_published_dtype_cannot_hold_keeps_its_values(tmp_path):
    model = published(models.llama(), tmp_path / "float")
    with pytest.warns(match="input_layernorm.weight.* stay in float32"):
        recipe = {"extends": "fp8-vllm-dynamic", "server": None, "smoothing": {"alpha": 0.5}}
        export = exported(model, tmp_path / "out", recipe)
    name = "model.layers.0.input_layernorm.weight"
    assert torch.equal(export[name], model.get_parameter(name))


def test_the_names_are_the_sources_own_even_where_transformers_would_save_others(tmp_path):
    published(models.bert(), source := tmp_path / "float")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def renamed(tensors):
        for new, name in old.items():
            tensors = {key.replace(new, name): tensor for key, tensor in tensors.items()}
        return tensors

    with_tensors(source, renamed)
    model = type(models.bert()).from_pretrained(source, dtype=torch.float32)
    assert stored(source).keys() <= exported(model, tmp_path / "out").keys()
    assert not any("LayerNorm.weight" in key for key in stored(tmp_path / "out"))


@pytest.fixture
def checkpoint(tmp_path):
    """Its source has a draft head, a head stored twice, and files that transformers ignores."""
    published(models.llama(), source := tmp_path / "float")
    draft = {"mtp.fc.weight": torch.randn(4, 4).bfloat16()}
    with_tensors(
        source, lambda t: t | draft | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}
    )
    for name in ("special_tokens_map.json", "video_preprocessor_config.json", "LICENSE"):
        (source / name).write_text("{ }")
    (source / "generation_config.json").write_text('{"do_sample": true,   "temperature": 0.3}')
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    (source / "patients.txt").write_text("private")
    model = type(models.llama()).from_pretrained(source, dtype=torch.float32)
    ptq.save(ptq.quantize(model, models.token_batches(), "fp8-vllm-dynamic"), tmp_path / "q")
    return tmp_path / "q"


def files(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and p.name not in ("config.json", RECORD))
    return {p.relative_to(folder): p.read_bytes() for p in paths if p.suffix != ".safetensors"}


@pytest.mark.parametrize("flags", [(), ("--low-memory",)])
def test_unloaded_tensors_and_companion_files_are_copied(cli, checkpoint, tmp_path, flags):
    source, out = tmp_path / "float", tmp_path / "out"
    result = cli("export", checkpoint, "--format", "compressed-tensors", "--out", out, *flags)
    assert result.code == 0, result.err
    (source / "patients.txt").unlink()
    assert files(out) == files(source)
    assert not list(checkpoint.glob("patients*"))
    for key in ("mtp.fc.weight", "lm_head.weight"):
        assert torch.equal(stored(out)[key], stored(source)[key])
    assert "mtp.fc" in config_of(out)["quantization_config"]["ignore"]


@pytest.mark.parametrize("fate", ["deleted", "retrained"])
def test_without_its_source_an_export_lacks_only_what_it_names(checkpoint, tmp_path, fate):
    source, out = tmp_path / "float", tmp_path / "out"
    (source / "patients.txt").unlink()
    names, companions = stored(source).keys(), files(source)
    if fate == "deleted":
        shutil.rmtree(source)
    else:
        with_tensors(source, lambda tensors: {key: t * 2 for key, t in tensors.items()})
    with pytest.warns(match=r"the export lacks mtp\.fc\.weight\. "):
        ptq.export_compressed_tensors(ptq.load(checkpoint), out)
    assert names - stored(out).keys() == {"mtp.fc.weight"}
    assert files(out) == companions
    assert config_of(out)["dtype"] == "bfloat16"
    loaded(out)


def test_a_users_changes_beat_the_sources_files(checkpoint, tmp_path):
    (checkpoint / "additional_chat_templates" / "tools.jinja").write_text("mine")
    model = ptq.load(checkpoint)
    model.generation_config.temperature = 0.9
    with warnings.catch_warnings():
        warnings.simplefilter("error", ptq.errors.PtqWarning)
        ptq.export_compressed_tensors(model, out := tmp_path / "out")
    assert (out / "additional_chat_templates" / "tools.jinja").read_text() == "mine"
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.9
