import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptq
from ptq.export import comfyui
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models

PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}


def quantized(name, recipe, dtype=torch.float32):
    build, batches = models.ZOO[name]
    return ptq.quantize(build().to(dtype), batches(), recipe)


@pytest.mark.parametrize(
    ("export", "name", "recipe", "message"),
    [
        ("quant_params", "mlp", "fp8-mi300-best", r"a shift \(0, 2, 4\).*fp8-mi300"),
        ("quant_params", "mlp", {"inputs": PER_TOKEN}, "a dynamic input scale"),
        ("quant_params", "resnet", {"fold_batchnorm": True}, "BatchNorm"),
        ("comfyui", "cnn", "fp8-h100", "other than nn.Linear.*per-channel.*fp8-comfyui"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_writing(
    tmp_path, export, name, recipe, message
):
    with pytest.raises(ptq.PtqError, match=message):
        getattr(ptq, f"export_{export}")(quantized(name, recipe), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_consumer_catches_an_input_scale_that_is_2_percent_off(tmp_path, monkeypatch):
    real = comfyui._layer_tensors

    def off(layer):
        return real(layer) | {"input_scale": real(layer)["input_scale"] * 1.02}

    monkeypatch.setattr(comfyui, "_layer_tensors", off)
    with pytest.raises(ptq.VerificationError, match="consumer"):
        ptq.export_comfyui(quantized("llama", "fp8-comfyui"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_comfyui_gets_scalar_scales_and_float_convolutions(tmp_path):
    verdict = ptq.export_comfyui(quantized("cnn", "fp8-comfyui"), tmp_path / "m.safetensors")
    assert [record.check for record in verdict.layers] == ["read-back", "consumer"]
    stored = load_file(tmp_path / "m.safetensors")
    assert json.loads(bytes(stored["7.comfy_quant"].tolist())) == {"format": "float8_e4m3fn"}
    assert (stored["7.weight"].dtype, stored["0.weight"].dtype) == (
        torch.float8_e4m3fn,
        torch.float32,
    )
    assert stored["7.weight_scale"].shape == stored["7.input_scale"].shape == ()


@pytest.mark.parametrize("recipe", ["fp8-mi300", "int8"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("cnn", torch.float32), ("gpt2", torch.float32), ("llama", torch.bfloat16)]
)
def test_quant_params_import_back_to_the_same_model(tmp_path, name, dtype, recipe):
    model, (build, batches) = quantized(name, recipe, dtype), models.ZOO[name]
    ptq.export_quant_params(model, tmp_path / "out")
    back, batch = ptq.import_quant_params(tmp_path / "out", build().to(dtype)), batches()[0]
    for ours, theirs in zip(*(quant_layers(m).values() for m in (model, back)), strict=True):
        assert torch.equal(
            ours.weight_codes.view(torch.uint8), theirs.weight_codes.view(torch.uint8)
        )
    assert torch.equal(models.output(back, batch), models.output(model, batch))
    assert name == "cnn" or back.lm_head.weight is back.get_input_embeddings().weight


def test_entries_that_cannot_be_honoured_are_refused_or_left_in_float(tmp_path):
    model = quantized("mlp", models.recipe("int8"))
    ptq.export_quant_params(model, tmp_path)
    entries = json.loads((tmp_path / "quant_params.json").read_text())
    entries["2"] = {"smoothquant_mul": entries["2"]["smoothquant_mul"]}
    entries["attention.out_q"] = {"act_scale": 0.1, "act_zp": 0}
    (tmp_path / "quant_params.json").unlink()
    (tmp_path / "vae_quant_params.json").write_text(json.dumps(entries))
    (tmp_path / "params.safetensors").rename(tmp_path / "vae_params.safetensors")
    with pytest.raises(ptq.PtqError, match=r"2 \(.*attention.out_q \(.*--skip-unsupported"):
        ptq.import_quant_params(tmp_path, models.mlp())
    with pytest.warns(match="stay in float"):
        back = ptq.import_quant_params(tmp_path, models.mlp(), skip_unsupported=True)
    torch.testing.assert_close(back[2].weight, model[2].weight)
    assert [layer.name for layer in record_of(back).skipped] == ["2", "attention.out_q"]


def test_weights_of_another_model_are_refused(tmp_path):
    ptq.export_quant_params(quantized("mlp", "int8"), tmp_path)
    stored = load_file(tmp_path / "params.safetensors")
    save_file(
        {k: t.clone() for k, t in stored.items() if k != "4.bias"}, tmp_path / "params.safetensors"
    )
    with pytest.raises(ptq.PtqError, match=r"it lacks 4\.bias"):
        ptq.import_quant_params(tmp_path, models.mlp())


def test_an_export_replaces_only_an_export_and_loses_no_file(tmp_path):
    model = quantized("mlp", "int8")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ptq.PtqError, match="not such an export"):
        ptq.export_quant_params(model, tmp_path)
    for _ in range(2):
        ptq.export_quant_params(model, tmp_path / "out")
    (tmp_path / "notes.txt").rename(tmp_path / "out" / "notes.txt")
    with pytest.raises(ptq.PtqError, match=r"would lose notes\.txt"):
        ptq.export_quant_params(model, tmp_path / "out")
