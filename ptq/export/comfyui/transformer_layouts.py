"""The layouts of diffusion transformers in ComfyUI 0.24.0.

The names are those of its models in comfy/ldm/. What it assumes is in comfy/model_detection.py.
"""

from ptq.export.comfyui.layouts import Config, Layout, Names, Source, blocks, under
from ptq.targets import comfyui as fused

_FINAL_LAYER: Names = {
    "final_layer.adaLN_modulation.1": Source(("norm_out.linear",), swapped=True),
    "final_layer.linear": "proj_out",
}


def flux(config: Config) -> Layout:
    embedders = _embedders("time_text_embed", time="timestep", vector="text", guidance="guidance")
    double = {
        "img_mod.lin": "norm1.linear",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mod.lin": "norm1_context.linear",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
    }
    single: Names = {
        "modulation.lin": "norm.linear",
        "linear1": fused.ATTENTION_AND_MLP,
        "linear2": "proj_out",
    }
    return Layout(
        _flux_family(config, embedders, double, single),
        sizes={"attention_head_dim": 128, "patch_size": 1, "out_channels": 64},
        settings={"axes_dims_rope": [16, 56, 56]},
    )


def flux2(config: Config) -> Layout:
    top = _embedders("time_guidance_embed", time="timestep", guidance="guidance") | {
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    }
    double = {
        "img_mlp.0": "ff.linear_in",
        "img_mlp.2": "ff.linear_out",
        "txt_mlp.0": "ff_context.linear_in",
        "txt_mlp.2": "ff_context.linear_out",
    }
    single = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    return Layout(
        _flux_family(config, top, double, single),
        sizes={
            "attention_head_dim": 128,
            "patch_size": 1,
            "out_channels": 128,
            "mlp_ratio": 3,
            "timestep_guidance_channels": 256,
        },
        settings={"axes_dims_rope": [32, 32, 32, 32], "rope_theta": 2000, "eps": 1e-6},
    )


def _flux_family(config: Config, top: Names, double: Names, single: Names) -> dict[str, Source]:
    """Add what FLUX.1 and FLUX.2 have in common to the names of either."""
    top = {"img_in": "x_embedder", "txt_in": "context_embedder", **top, **_FINAL_LAYER}
    double = {
        "img_attn.qkv": fused.IMAGE_ATTENTION,
        "img_attn.proj": "attn.to_out.0",
        **_flux_norms("img_attn.norm.", "attn.norm_"),
        "txt_attn.qkv": fused.TEXT_ATTENTION,
        "txt_attn.proj": "attn.to_add_out",
        **_flux_norms("txt_attn.norm.", "attn.norm_added_"),
        **double,
    }
    single = {**_flux_norms("norm.", "attn.norm_"), **single}
    return (
        under("", "", top)
        | blocks("double_blocks", "transformer_blocks", config["num_layers"], double)
        | blocks("single_blocks", "single_transformer_blocks", config["num_single_layers"], single)
    )


def _embedders(parent: str, **names: str) -> dict[str, str]:
    """The two layers of each embedder. `names` has diffusers' name for each of ComfyUI's."""
    return {
        f"{theirs}_in.{layer}": f"{parent}.{ours}_embedder.{linear}"
        for theirs, ours in names.items()
        for layer, linear in (("in_layer", "linear_1"), ("out_layer", "linear_2"))
    }


def _flux_norms(theirs: str, ours: str) -> dict[str, Source]:
    """The published Flux files call a norm's weight `scale`, and ComfyUI reads that name."""
    norms = {"query_norm": "q", "key_norm": "k"}
    return under(theirs, ours, {k: Source((v,), weight_key="scale") for k, v in norms.items()})


def sd3(config: Config) -> Layout:
    top: Names = {
        "": "pos_embed",  # the table of positions, which ComfyUI keeps in the model itself
        "x_embedder.proj": "pos_embed.proj",
        "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
        "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
        "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
        "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
        "context_embedder": "context_embedder",
        **_FINAL_LAYER,
    }
    block: Names = {
        "x_block.adaLN_modulation.1": "norm1.linear",
        "x_block.attn.qkv": fused.IMAGE_ATTENTION,
        "x_block.attn.ln_q": "attn.norm_q",
        "x_block.attn.ln_k": "attn.norm_k",
        "x_block.attn.proj": "attn.to_out.0",
        "x_block.attn2.qkv": fused.SECOND_ATTENTION,
        "x_block.attn2.ln_q": "attn2.norm_q",
        "x_block.attn2.ln_k": "attn2.norm_k",
        "x_block.attn2.proj": "attn2.to_out.0",
        "x_block.mlp.fc1": "ff.net.0.proj",
        "x_block.mlp.fc2": "ff.net.2",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
        "context_block.attn.qkv": fused.TEXT_ATTENTION,
        "context_block.attn.ln_q": "attn.norm_added_q",
        "context_block.attn.ln_k": "attn.norm_added_k",
        "context_block.attn.proj": "attn.to_add_out",
        "context_block.mlp.fc1": "ff_context.net.0.proj",
        "context_block.mlp.fc2": "ff_context.net.2",
    }
    depth = config["num_layers"]
    modules = under("", "", top) | blocks("joint_blocks", "transformer_blocks", depth, block)
    # The last block's text side has only a scale and a shift, ordered as in the final layer.
    last = f"joint_blocks.{depth - 1}.context_block.adaLN_modulation.1"
    modules[last] = modules[last]._replace(swapped=True)
    return Layout(
        modules,
        sizes={"in_channels": 16, "caption_projection_dim": 64 * depth},
        settings={
            "attention_head_dim": 64,
            "qk_norm": "rms_norm" if config["qk_norm"] else None,
            # Without a stored table, ComfyUI computes positions by another rule than diffusers.
            "pos_embed_max_size": config["pos_embed_max_size"] or "a number",
        },
    )


def qwen_image(config: Config) -> Layout:
    return Layout(
        sizes={"attention_head_dim": 128, "num_attention_heads": 24, "joint_attention_dim": 3584},
        settings={
            "axes_dims_rope": [16, 56, 56],
            "use_layer3d_rope": config.get("use_additional_t_cond"),
        },
        markers=("__index_timestep_zero__",) if config.get("zero_cond_t") else (),
    )


def hidream(config: Config) -> Layout:
    return Layout(
        sizes={"attention_head_dim": 128, "num_attention_heads": 20, "patch_size": 2},
        settings={
            "num_layers": 16,
            "num_single_layers": 32,
            "num_routed_experts": 4,
            "num_activated_experts": 2,
            "axes_dims_rope": [64, 32, 32],
            "llama_layers": [*range(32), *[31] * 16],
        },
    )


def ernie_image(config: Config) -> Layout:
    return Layout(
        sizes={"hidden_size": 4096, "num_attention_heads": 32, "patch_size": 1},
        settings={
            "num_layers": 36,
            "rope_theta": 256,
            "rope_axes_dim": [32, 48, 48],
            "eps": 1e-6,
            "qk_layernorm": True,
        },
    )


def kandinsky5(config: Config) -> Layout:
    axes = [32, 48, 48] if config["model_dim"] in (2560, 4096) else [16, 24, 24]
    settings = {"axes_dims": axes, "patch_size": [1, 2, 2]}
    return Layout(sizes={"out_visual_dim": 16}, settings=settings)
