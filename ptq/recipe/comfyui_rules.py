"""The layers of diffusers' models that ComfyUI keeps in one tensor, with one pair of scales.

Read in ComfyUI 0.24.0. Each group lists name endings under one parent, in the order of their rows.
"""

# comfy/ldm/flux/layers.py: SingleStreamBlock.linear1
ATTENTION_AND_MLP = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
# comfy/ldm/flux/layers.py: DoubleStreamBlock.img_attn.qkv
# comfy/ldm/modules/diffusionmodules/mmdit.py: JointBlock.x_block.attn.qkv
IMAGE_ATTENTION = ("attn.to_q", "attn.to_k", "attn.to_v")
# The same files: DoubleStreamBlock.txt_attn.qkv and JointBlock.context_block.attn.qkv
TEXT_ATTENTION = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
# comfy/ldm/modules/diffusionmodules/mmdit.py: JointBlock.x_block.attn2.qkv, in SD3.5 Medium
SECOND_ATTENTION = ("attn2.to_q", "attn2.to_k", "attn2.to_v")

FUSED: tuple[tuple[str, ...], ...] = (
    ATTENTION_AND_MLP,
    IMAGE_ATTENTION,
    TEXT_ATTENTION,
    SECOND_ATTENTION,
)
