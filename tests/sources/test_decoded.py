"""A source in FP8 or compressed-tensors is decoded exactly, and quantized again."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

import ptq
from ptq.execution.paging import is_paged, paged_in
from ptq.models import compressed
from ptq.models.loading import ModelOptions, load_float_model
from tests import models

BLOCK = 24  # it divides no width of the model, so the scales' shape alone would mislead


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(low_memory=False):
    return load_float_model(ModelOptions("model", device="cpu", low_memory=low_memory))


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def published_in_fp8(model):
    """As DeepSeek has it, with the scales in another shard. Returns what NumPy makes of it."""
    model.bfloat16().save_pretrained("model")
    tensors = load_file("model/model.safetensors")
    tensors["model.layers.9.mlp.up_proj.weight"] = torch.randn(40, 30)  # a draft head
    scales, expected = {}, {}
    for name in [
        name for name in tensors if "proj" in name or ".w" in name.removesuffix(".weight")
    ]:
        rows, columns = tensors[name].shape
        scale = 1e-3 * (1 + torch.rand(-(-rows // BLOCK), -(-columns // BLOCK)))
        spread = np.kron(scale.numpy(), np.ones((BLOCK, BLOCK), "f4"))[:rows, :columns]
        codes = (
            (tensors[name].float().numpy() / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        )
        expected[name] = torch.from_numpy(codes.astype("f4") * spread)
        tensors[name] = torch.from_numpy(codes.view("u1")).view(torch.float8_e4m3fn)
        scales |= {
            f"{name}_scale_inv": scale,
            name.replace("weight", "input_scale"): torch.ones(()),
        }
    Path("model/model.safetensors").unlink()
    shards = {"a.safetensors": tensors, "b.safetensors": scales}
    for file, own in shards.items():
        save_file(own, f"model/{file}")
    index = {"weight_map": {name: file for file, own in shards.items() for name in own}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    return expected


@pytest.mark.parametrize("low_memory", [False, True])
def test_fp8_blocks_are_decoded_bit_for_bit(low_memory):
    expected = published_in_fp8(models.llama())
    model = loaded(low_memory)
    found = {name: paged_in(p) for name, p in model.named_parameters() if name in expected}
    assert is_paged(model) == low_memory and len(found) == len(expected) - 1
    assert all(torch.equal(found[name], expected[name]) for name in found)


def test_it_is_quantized_again_block_by_block_and_served(cli):
    expected = published_in_fp8(models.llama(hidden_size=64, intermediate_size=128))
    save_file({"input_ids": torch.randint(50, (12, 16))}, "data.safetensors")
    cli(
        "calibrate",
        "--model",
        "model",
        "--data",
        "data.safetensors",
        "--target",
        "vllm",
        "--low-memory",
        "--out",
        "q",
    )
    assert "quantization_config" not in json.loads(Path("q/config.json").read_text())
    cli("export", "q", "--out", "served")
    served, draft = load_file("served/model.safetensors"), "model.layers.9.mlp.up_proj.weight"
    assert not [name for name in served if "scale_inv" in name]
    assert torch.equal(served[draft], expected[draft].bfloat16())
    assert json.loads(Path("served/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"]
)
def test_compressed_tensors_are_decoded_as_their_own_library_does(preset):
    model, scheme = (
        models.llama(hidden_size=128, intermediate_size=256),
        preset_name_to_scheme(preset, ["Linear"]),
    )
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        blocks = layer.weight.detach().reshape(*layer.weight_scale.shape, -1)
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.fill_(512)
        scale, zero = calculate_qparams(*blocks.aminmax(dim=-1), scheme.weights, overall)
        layer.weight_scale.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("model")
    compressor.update_config("model")
    theirs, _ = compressed.load_model(Path("model"), model, torch.float32, dequantize=True)
    ours, name = loaded(), "model.layers.1.mlp.down_proj.weight"
    rounding = 2**-8 if preset == "NVFP4A16" else 0  # the library gives that in bfloat16
    torch.testing.assert_close(
        ours.get_parameter(name), theirs.get_parameter(name), rtol=rounding, atol=0
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weight_block_size": None}, "does not say how scales"),
        ({"transform_config": {"config_groups": {}}}, "with rotations"),
        ({"format": "marlin-24"}, "the format marlin-24"),
        ({"quant_method": "awq"}, "already quantized"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(config, message):
    published_in_fp8(models.llama())
    edit_config(
        quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK] * 2} | config
    )
    with pytest.raises(ptq.PtqError, match=message):
        loaded()
