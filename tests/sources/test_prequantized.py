"""A source that another tool has quantized is never read as plain floats."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ptq
from ptq.models.loading import ModelOptions, load_float_model
from tests import models

LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture
def state(tmp_path, monkeypatch):
    """The tensors of the float model in the folder `model`."""
    monkeypatch.chdir(tmp_path)
    (model := models.llama(tie_word_embeddings=False)).save_pretrained("model")
    return model.state_dict()


def loaded(low_memory=False):
    return load_float_model(ModelOptions("model", device="cpu", low_memory=low_memory))


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight", torch.float8_e4m3fn),
        ("weight", torch.int8),
        ("weight", torch.uint8),
        ("qweight", torch.int32),
        ("weight_scale_inv", torch.float32),
        ("scale", torch.float32),
        ("lora_A", torch.float32),
    ],
)
def test_codes_and_scales_are_refused_by_name(state, name, dtype, low_memory):
    state[f"{LAYER}.{name}"] = state[f"{LAYER}.weight"].to(dtype, copy=True)
    save_file(state, "model/model.safetensors")
    with pytest.raises(ptq.PtqError, match=f"(already quantized|LoRA).*{LAYER}.{name}"):
        loaded(low_memory)


def test_pickled_codes_are_refused(state):
    Path("model/model.safetensors").unlink()
    torch.save(state, "model/pytorch_model.bin")
    assert torch.equal(loaded().lm_head.weight, state["lm_head.weight"])
    state[f"{LAYER}.weight"] = state[f"{LAYER}.weight"].to(torch.int8)
    torch.save(state, "model/pytorch_model.bin")
    with pytest.raises(ptq.PtqError, match="weight is stored as int8"):
        loaded()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("quantize_config.json", {"bits": 4}),
        ("config.json", {"quantization": {"bits": 4}}),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "gptq"}}}),
    ],
)
def test_another_tools_files_are_refused_by_name(state, name, content):
    path = Path("model", name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    with pytest.raises(ptq.PtqError, match=f"already quantized.*{name}"):
        loaded()


def test_a_float_model_may_hold_integers_and_describe_an_onnx_copy(state):
    extra = {"attn.bias": torch.ones(4, 4, dtype=torch.uint8), "position_ids": torch.arange(4)}
    save_file(state | extra, "model/model.safetensors")
    Path("model/quantize_config.json").write_text('{"per_channel": true, "reduce_range": true}')
    assert torch.equal(loaded().lm_head.weight, state["lm_head.weight"])


def test_a_pipelines_codes_and_adapter_are_refused(tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.chdir(tmp_path)
    Path("model/unet").mkdir(parents=True)
    Path("model/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    codes = {"conv_in.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}
    save_file(codes, "model/unet/diffusion_pytorch_model.safetensors")
    with pytest.raises(ptq.PtqError, match="the unet of model is already quantized"):
        loaded()
    save_file({}, "model/pytorch_lora_weights.safetensors")
    with pytest.raises(ptq.PtqError, match="pytorch_lora_weights"):
        loaded()


def test_packed_weights_in_memory_are_refused():
    model = models.mlp()
    model[2].weight = torch.nn.Parameter(torch.ones(20, 3, dtype=torch.int32), False)
    with pytest.raises(ptq.PtqError, match="already quantized"):
        ptq.quantize(model, models.mlp_batches())
