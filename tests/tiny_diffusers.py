"""Tiny random denoisers, of sizes that ComfyUI loads, and a batch for each."""

import diffusers
import torch
from torch import nn


def _with_distinct_norms(model):
    """Norms start as all ones, which would hide two of them changing places."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "norm" in name:
            nn.init.uniform_(parameter, 0.5, 1.5)
    return model.eval()


def flux(**changes):
    config = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    config |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "guidance_embeds": True}
    return _with_distinct_norms(diffusers.FluxTransformer2DModel(**config | changes))


def flux2():
    config = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    return _with_distinct_norms(diffusers.Flux2Transformer2DModel(**config, joint_attention_dim=8))


def flux2_batch(channels=128, axes=4):
    return {
        "hidden_states": torch.randn(2, 6, channels),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "timestep": torch.rand(2),
        "guidance": torch.rand(2),
        "img_ids": torch.rand(6, axes),
        "txt_ids": torch.zeros(3, axes),
    }


def flux_batch():
    return flux2_batch(64, 3) | {"pooled_projections": torch.randn(2, 8)}


def sd3(**changes):
    config = {"num_layers": 2, "num_attention_heads": 2, "caption_projection_dim": 128}
    config |= {"joint_attention_dim": 8, "pooled_projection_dim": 8}
    config |= {"sample_size": 4, "pos_embed_max_size": 4}
    return _with_distinct_norms(diffusers.SD3Transformer2DModel(**config | changes))


def sd3_batch():
    return {
        "hidden_states": torch.randn(2, 16, 4, 4),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2) * 1000,
    }


def unet(width=320, text=768, **changes):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(width, 32),
        layers_per_block=1,
        cross_attention_dim=text,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **changes,
    )
    return _with_distinct_norms(model)


def unet_batch(text=768):
    return {
        "sample": torch.randn(1, 4, 4, 4),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 3, text),
    }
