import json
from functools import partial

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file
from torch import nn

import ptq
from ptq.export.comfyui import writing
from ptq.layers import parts_of, quant_layers
from tests import models
from tests import tiny_diffusers as tiny

# The recipe without its slow searches.
QUICK = {"extends": "fp8-comfyui", "weights": {"rounding": "nearest", "range": "max"}}
ONE_LAYER = QUICK | {"include": "proj_out"}
FEW_LAYERS = QUICK | {"include": ["*.attn1.*", "mid_block.*.time_emb_proj"]}


def exported(model, tmp_path):
    ptq.export_comfyui(model, tmp_path / "m.safetensors")
    return load_file(tmp_path / "m.safetensors")


def assert_refused(model, tmp_path, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_comfyui(model, tmp_path / "m.safetensors")
    assert not list(tmp_path.iterdir())


def decoded(stored):
    """The file as a float model's, with each weight multiplied by its scale."""
    floats = {k: t for k, t in stored.items() if not k.endswith(("_scale", "comfy_quant"))}
    for name in (key.removesuffix("comfy_quant") for key in stored if key.endswith("comfy_quant")):
        floats[f"{name}weight"] = stored[f"{name}weight"].float() * stored[f"{name}weight_scale"]
    return floats


def from_flux(floats, model):
    """diffusers splits Flux's single blocks at the published width, so it gets padded ones."""
    width = model.inner_dim
    for key in [key for key in floats if ".linear1." in key]:
        pieces = floats[key].split(width)
        floats[key] = torch.cat([p.repeat_interleave(3072 // width, 0) for p in pieces])
    found = converters.convert_flux_transformer_checkpoint_to_diffusers(floats)
    padded = [k for k in found if k.startswith("single") and (".to_" in k or "proj_mlp" in k)]
    return found | {key: found[key][:: 3072 // width] for key in padded}


def from_flux2(floats, model):
    return converters.convert_flux2_transformer_checkpoint_to_diffusers(floats)


def from_sd3(floats, model):
    return converters.convert_sd3_transformer_checkpoint_to_diffusers(floats)


def from_unet(floats, model):
    floats = {f"model.diffusion_model.{key}": tensor for key, tensor in floats.items()}
    return converters.convert_ldm_unet_checkpoint(floats, model.config)


SD35 = partial(tiny.sd3, qk_norm="rms_norm", dual_attention_layers=(0,))


@pytest.mark.parametrize(
    ("build", "batch", "convert", "recipe"),
    [
        pytest.param(tiny.flux, tiny.flux_batch, from_flux, QUICK, id="flux"),
        pytest.param(tiny.flux, tiny.flux_batch, from_flux, ONE_LAYER, id="flux in float"),
        pytest.param(tiny.flux2, tiny.flux2_batch, from_flux2, QUICK, id="flux2"),
        pytest.param(tiny.sd3, tiny.sd3_batch, from_sd3, QUICK, id="sd3"),
        pytest.param(SD35, tiny.sd3_batch, from_sd3, QUICK, id="sd3.5"),
        pytest.param(tiny.unet, tiny.unet_batch, from_unet, FEW_LAYERS, id="unet"),
    ],
)
def test_diffusers_converts_the_file_back_to_the_same_weights(
    tmp_path, build, batch, convert, recipe
):
    model = build()
    keys = set(model.state_dict())
    model = ptq.quantize(model, [batch()], recipe)
    expected = {key: tensor for key, tensor in model.state_dict().items() if key in keys}
    for name, layer in quant_layers(model).items():
        expected[f"{name}.weight"] = parts_of(layer).weight.dequantize()
    found = convert(decoded(exported(model, tmp_path)), model)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_fused_tensor_has_the_scales_of_each_part(tmp_path):
    model = ptq.quantize(tiny.flux().bfloat16(), [bfloat16(tiny.flux_batch())], QUICK)
    stored, block = exported(model, tmp_path), model.single_transformer_blocks[0]
    assert stored["single_blocks.0.linear1.weight"].shape == (7 * 128, 128)
    assert stored["single_blocks.0.linear1.bias"].dtype == torch.bfloat16
    for part in block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp:
        for key in "weight_scale", "input_scale":
            assert torch.equal(stored[f"single_blocks.0.linear1.{key}"], getattr(part, key))


def bfloat16(batch):
    return {name: tensor.bfloat16() for name, tensor in batch.items()}


def test_parts_with_their_own_scales_are_refused_with_the_recipe_line(tmp_path):
    recipe = models.recipe("e4m3fn", "none", {"granularity": "tensor"}, bias_correction=False)
    model = ptq.quantize(tiny.flux(), [tiny.flux_batch()], recipe)
    assert_refused(model, tmp_path, r"attn\.to_q.*img_attn\.qkv.*weight_scale.*`server: comfyui`")


def test_parts_that_differ_in_any_other_way_are_refused(tmp_path):
    model = ptq.quantize(tiny.flux(), [tiny.flux_batch()], QUICK)
    block = model.single_transformer_blocks[0]
    block.proj_mlp.input_scale = block.proj_mlp.input_scale * 2
    assert_refused(model, tmp_path, "linear1, which has one input_scale")
    block.proj_mlp = nn.Linear(128, 512)
    assert_refused(model, tmp_path, r'only some.*`exclude: \["single_transformer_blocks.0.attn')


@pytest.mark.parametrize(
    ("build", "batch", "message"),
    [
        (partial(tiny.flux, axes_dims_rope=(32, 48, 48)), tiny.flux_batch, "axes_dims_rope is"),
        (
            partial(tiny.sd3, attention_head_dim=32, num_attention_heads=4),
            tiny.sd3_batch,
            "attention_head_dim is 64, not 32",
        ),
        (partial(tiny.sd3, qk_norm="layer_norm"), tiny.sd3_batch, "qk_norm is rms_norm"),
        (partial(tiny.sd3, pos_embed_max_size=None), tiny.sd3_batch, "pos_embed_max_size"),
    ],
)
def test_a_setting_that_comfyui_cannot_see_is_refused(tmp_path, build, batch, message):
    model = ptq.quantize(build(), [batch()], QUICK | {"include": "*embedder.linear_1"})
    assert_refused(model, tmp_path, f"compute this .* wrongly.*{message}")


def test_a_unet_with_other_heads_than_its_family_is_refused(tmp_path):
    model = tiny.unet(attention_head_dim=4)
    model.time_embedding.linear_1 = quantized_linear()
    assert_refused(model, tmp_path, r"attention_head_dim is \[8, 8\], not 4")


def test_sizes_that_comfyui_cannot_load_get_its_names_and_a_warning(tmp_path):
    model = tiny.flux(attention_head_dim=16, axes_dims_rope=(4, 4, 8))
    with pytest.warns(match="will fail.*attention_head_dim is 128, not 16"):
        stored = exported(ptq.quantize(model, [tiny.flux_batch()], "fp8-comfyui"), tmp_path)
    assert "double_blocks.0.img_attn.qkv.weight_scale" in stored


def test_a_diffusers_model_without_a_layout_is_refused_by_name(tmp_path):
    unet = ptq.quantize(tiny.unet(32, 16), [tiny.unet_batch(16)], FEW_LAYERS)
    assert_refused(unet, tmp_path, "this UNet2DConditionModel.*drop its scales")
    pixart = diffusers.PixArtTransformer2DModel(2, 8, num_layers=1, cross_attention_dim=16)
    pixart.proj_out = quantized_linear()
    assert_refused(pixart, tmp_path, "this PixArtTransformer2DModel.*drop its scales")


def quantized_linear():
    return ptq.quantize(nn.Sequential(nn.Linear(12, 4)), models.mlp_batches(1), QUICK)[0]


def test_a_subclass_is_converted_but_not_its_additions_nor_a_wrapper(tmp_path):
    class Mine(diffusers.FluxTransformer2DModel):
        pass

    model = ptq.quantize(Mine.from_config(tiny.flux().config), [tiny.flux_batch()], ONE_LAYER)
    assert_refused(nn.ModuleDict({"model": model}), tmp_path, "Export its module model instead")
    model.adapter = nn.Linear(2, 2)
    assert_refused(model, tmp_path, "no place for adapter")
    del model.adapter
    assert "final_layer.linear.comfy_quant" in exported(model, tmp_path)


@pytest.mark.filterwarnings("ignore:ComfyUI's own loader")
@pytest.mark.parametrize("zero_cond_t", [False, True])
def test_qwen_image_keeps_its_names(tmp_path, zero_cond_t):
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=1, num_attention_heads=1, joint_attention_dim=8, zero_cond_t=zero_cond_t
    )
    keys = set(model.state_dict()) | ({"__index_timestep_zero__"} if zero_cond_t else set())
    model.proj_out = quantized_linear()
    assert set(decoded(exported(model, tmp_path))) == keys


def test_another_module_keeps_its_names_with_scalar_scales_and_float_convolutions(tmp_path):
    model = ptq.quantize(models.cnn(), models.cnn_batches(), "fp8-comfyui")
    verdict = ptq.export_comfyui(model, tmp_path / "m.safetensors")
    assert [record.check for record in verdict.layers] == ["read-back", "consumer"]
    stored = load_file(tmp_path / "m.safetensors")
    assert set(decoded(stored)) == set(models.cnn().state_dict())
    assert json.loads(bytes(stored["7.comfy_quant"].tolist())) == {"format": "float8_e4m3fn"}
    assert stored["7.weight"].dtype == torch.float8_e4m3fn
    assert stored["0.weight"].dtype == torch.float32
    assert stored["7.weight_scale"].shape == stored["7.input_scale"].shape == ()


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    model = ptq.quantize(models.cnn(), models.cnn_batches(), "fp8-h100")
    assert_refused(model, tmp_path, "other than nn.Linear.*per-channel.*fp8-comfyui")


def test_the_consumer_catches_an_input_scale_that_is_2_percent_off(tmp_path, monkeypatch):
    real = writing._layer_tensors

    def off(layer):
        return real(layer) | {"input_scale": real(layer)["input_scale"] * 1.02}

    monkeypatch.setattr(writing, "_layer_tensors", off)
    assert_refused(ptq.quantize(models.mlp(), models.mlp_batches(), QUICK), tmp_path, "consumer")
