import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ptq
from ptq.export.quant_params import sharktank
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models, tiny_diffusers

PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}


def quantized(name, recipe, dtype=torch.float32):
    build, batches = models.ZOO[name]
    return ptq.quantize(build().to(dtype), batches(), recipe)


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("mlp", "fp8-mi300-best", r"a shift \(0, 2, 4\).*shift: false"),
        ("mlp", {"inputs": PER_TOKEN}, "a dynamic input scale"),
        ("resnet", {"fold_batchnorm": True}, "BatchNorm"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_writing(tmp_path, name, recipe, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_quant_params(quantized(name, recipe), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["fp8-mi300", "int8"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("cnn", torch.float32), ("gpt2", torch.float32), ("llama", torch.bfloat16)]
)
def test_quant_params_import_back_to_the_same_model(tmp_path, monkeypatch, name, dtype, recipe):
    monkeypatch.setattr(sharktank, "require_read_rightly", lambda _: None)  # GPT-2's still import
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
    with pytest.raises(ptq.PtqError, match="holds files, and no quant-params output"):
        ptq.export_quant_params(model, tmp_path)
    for _ in range(2):
        ptq.export_quant_params(model, tmp_path / "out")
    (tmp_path / "notes.txt").rename(tmp_path / "out" / "notes.txt")
    ptq.export_quant_params(model, tmp_path / "out")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def read(folder, name="quant_params.json"):
    return json.loads((folder / name).read_text())


def test_the_config_lies_beside_the_entries(tmp_path):
    ptq.export_quant_params(quantized("llama", models.recipe("int8")), tmp_path / "llama")
    assert read(tmp_path / "llama", "config.json")["hidden_size"] == 32
    model = quantized("mlp", models.recipe("int8"))
    ptq.export_quant_params(model, tmp_path / "mlp")
    assert read(tmp_path / "mlp", "config.json") == {}
    (tmp_path / "mlp" / "config.json").write_text('{"written": "by its user"}')
    with pytest.raises(ptq.PtqError, match=r"will not replace .*config\.json"):
        ptq.export_quant_params(model, tmp_path / "mlp")


def test_a_half_precision_unet_gets_one_dtype_and_a_warning_of_its_time_layers(tmp_path):
    unet = tiny_diffusers.unet(width=32, text=16).half()
    batch = {k: t.half() for k, t in tiny_diffusers.unet_batch(text=16).items()}
    recipe = models.recipe("int8", include=["conv_in", "mid_block.*.time_emb_proj"])
    with pytest.warns(match=r"in float, by `exclude: .*` \(mid_block.resnets.0.time_emb_proj"):
        ptq.export_quant_params(ptq.quantize(unet, [batch], recipe), tmp_path)
    assert read(tmp_path, "config.json")["block_out_channels"] == [32, 32]
    assert {t.dtype for t in load_file(tmp_path / "params.safetensors").values()} == {torch.float32}


def from_entry(bias=0.0, outputs=2, name="fc", **entry):
    linear = nn.Linear(3, outputs)
    nn.init.constant_(linear.bias, bias)
    entry = {"input_scale": 2**-10, "weight_scale": [2**-6] * outputs} | entry
    entry.setdefault("input_zp_dtype", "torch.int8")
    layer = ptq.QuantLinear.from_quant_param(linear, entry)
    return nn.ModuleDict({"attn": nn.ModuleDict({name: layer})})


def test_a_weights_zero_point_has_the_dtype_of_its_codes(tmp_path):
    ptq.export_quant_params(from_entry(weight_zp=[-26, 10]), tmp_path)
    entry = read(tmp_path)["attn.fc"]
    assert (entry["weight_zp"], entry["weight_zp_dtype"]) == ([-26, 10], "torch.int8")


def test_the_scale_of_a_single_output_is_a_scalar(tmp_path):
    model = ptq.quantize(nn.Sequential(nn.Linear(12, 1)), models.mlp_batches(1), "int8")
    ptq.export_quant_params(model, tmp_path)
    assert read(tmp_path)["0"]["weight_scale_shape"] == []


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [("torch.float8_e4m3fnuz", 0.999, 1.0), ("torch.int8", 32767.0, 32769.0)],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_that_overflows_in_sharktank_is_refused(tmp_path, dtype, fits, overflows, sign):
    with pytest.raises(ptq.PtqError, match=r"bias of attn\.fc would overflow.*margin: 1}"):
        ptq.export_quant_params(from_entry(sign * overflows, input_zp_dtype=dtype), tmp_path / "a")
    assert not list(tmp_path.iterdir())
    assert ptq.export_quant_params(from_entry(sign * fits, input_zp_dtype=dtype), tmp_path / "a")


def test_the_margin_that_the_refusal_names_is_the_least_that_mends_it(tmp_path):
    def export(margin):
        torch.manual_seed(0)
        model = models.mlp()
        nn.init.constant_(model[4].bias, 30)
        model = ptq.quantize(model, models.mlp_batches(), models.recipe(inputs={"margin": margin}))
        return ptq.export_quant_params(model, tmp_path)

    with pytest.raises(ptq.PtqError, match="the bias of 4 would") as refusal:
        export(1)
    margin = int(re.search(r"margin: (\d+)", str(refusal.value))[1])
    with pytest.raises(ptq.PtqError, match="would overflow"):
        export(margin - 1)
    assert export(margin)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_scale": 0.1}, "output_scale"),
        ({"name": "to_qkv", "input_zp_dtype": "torch.float8_e4m3fn"}, "loses the bias"),
        ({"name": "out_v"}, "quantizers of an attention"),
    ],
)
def test_what_sharktank_would_compute_wrongly_is_refused(tmp_path, options, message):
    with pytest.raises(ptq.PtqError, match=f"sharktank.*attn.*{message}"):
        ptq.export_quant_params(from_entry(**options), tmp_path)
    assert not list(tmp_path.iterdir())


def test_transposed_weights_are_refused_too(tmp_path):
    with pytest.raises(ptq.PtqError, match=r"sharktank.*c_attn.*\[in, out\]"):
        ptq.export_quant_params(quantized("gpt2", models.recipe("int8")), tmp_path)


def test_what_sharktank_would_fail_on_is_named(tmp_path):
    with pytest.warns(match="sharktank.*no matmul for e5m2.*attn"):
        ptq.export_quant_params(from_entry(input_zp_dtype="torch.float8_e5m2"), tmp_path)


def test_attention_has_an_entry_for_each_operand_and_comes_back(tmp_path):
    plain, batches = models.llama(num_hidden_layers=1), models.token_batches(1)
    keys, name = models.recipe(attention="e4m3fnuz"), "model.layers.0.self_attn"
    centred = ptq.quantize(copy.deepcopy(plain), batches, keys)
    with pytest.raises(ptq.PtqError, match=rf"centred .*\({name}\).*`attention: .centre: false.`"):
        ptq.export_quant_params(centred, tmp_path)
    model = ptq.quantize(copy.deepcopy(plain), batches, keys, target="sharktank")
    ptq.export_quant_params(model, tmp_path)
    entries = json.loads((tmp_path / "quant_params.json").read_text())
    assert entries[f"{name}.out_k"] == {
        "act_scale": model.get_submodule(name).ptq_attention.k_scale.item(),
        "act_scale_shape": [],
        "act_zp": 0,
        "act_zp_shape": [],
        "act_zp_dtype": "torch.float8_e4m3fnuz",
    }
    assert entries[f"{name}.output_softmax_quant"]["act_scale"] == pytest.approx(1 / 240)
    ptq.save(ptq.import_quant_params(tmp_path, copy.deepcopy(plain)), tmp_path / "q")
    found = models.output(ptq.load(tmp_path / "q"), batches[0])
    assert models.distance(found, models.output(model, batches[0])) < 1e-6

    for change, message in (
        ({"act_zp": 3}, "act_zp 0"),
        ({"act_scale": [1, 2]}, "single numbers"),
        ({"act_zp_dtype": "torch.int8"}, "expected one of"),
        ({"act_zp_dtype": "torch.float8_e4m3fn"}, "in one format"),
    ):
        changed = entries | {f"{name}.out_v": entries[f"{name}.out_v"] | change}
        (tmp_path / "quant_params.json").write_text(json.dumps(changed))
        with pytest.raises(ptq.PtqError, match=message):
            ptq.import_quant_params(tmp_path, plain)
