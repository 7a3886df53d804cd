import pytest
import torch
import transformers as hf

import ptq
from ptq.export.compressed_tensors import schemes
from ptq.export.compressed_tensors import writing as vllm
from tests import models
from tests.export.compressed_tensors.folders import PER_TOKEN


def quantized(name, recipe, dtype=torch.float32):
    build, batches = models.ZOO[name]
    return ptq.quantize(build().to(dtype), batches(), recipe)


@pytest.mark.parametrize("recipe", ["fp8-vllm", "int8-vllm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [None, "*", "*.down_proj"])
def test_transformers_loads_the_compressed_tensors_export(tmp_path, recipe, dtype, dynamic):
    overrides = [{"match": dynamic, "inputs": PER_TOKEN}] if dynamic else []
    model = quantized("llama", {"extends": recipe, "overrides": overrides}, dtype)
    verdict = ptq.export_compressed_tensors(model, tmp_path / "out")
    assert sum(record.check == "consumer" for record in verdict.layers) == 14
    loaded, (batch,) = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        models.token_batches(1),
    )
    exact = dtype == torch.float32 and not (dynamic and recipe == "int8-vllm")
    error = models.distance(models.output(loaded, batch), models.output(model, batch))
    assert error < (1e-3 if exact else 0.1)


def test_cache_scales_fit_what_the_model_caches_and_large_models_are_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "_SHARD_BYTES", 10_000)
    model, (batch,) = quantized("llama", "fp8-vllm"), models.token_batches(1)
    ptq.export_compressed_tensors(model, tmp_path, kv_cache=[batch])
    assert (tmp_path / "model.safetensors.index.json").is_file()
    attention = hf.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[1].self_attn
    cached = model(**batch, use_cache=True)[1].layers[1]
    assert attention.k_scale.item() * 224 == pytest.approx(cached.keys.abs().max().item())
    assert attention.v_scale.item() * 224 == pytest.approx(cached.values.abs().max().item())


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("llama", "fp8-mi300", "the format e4m3fnuz.*architecture lacks.*fp8-vllm"),
        ("llama", "int8", r"unfolded multiplier \(model.layers.0.*int8-vllm"),
        ("llama", "int8-best", "a shift"),
        ("gpt2", "fp8-vllm", "other than nn.Linear"),
        ("mlp", "fp8-vllm", "transformers builds"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_writing(tmp_path, name, recipe, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_compressed_tensors(quantized(name, recipe), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_consumer_catches_an_input_scale_that_is_2_percent_off(tmp_path, monkeypatch):
    real = schemes.tensors

    def off(*args):
        return real(*args) | {"input_scale": real(*args)["input_scale"] * 1.02}

    monkeypatch.setattr(schemes, "tensors", off)
    with pytest.raises(ptq.VerificationError, match="consumer"):
        ptq.export_compressed_tensors(quantized("llama", "int8-vllm"), tmp_path / "out")
    assert not list(tmp_path.iterdir())
