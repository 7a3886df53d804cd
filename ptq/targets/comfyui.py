"""ComfyUI, and the layers of diffusers' models that it keeps in one tensor with one scale.

Read in ComfyUI 0.24.0. Each group lists name endings under one parent, in the order of their rows.
"""

from ptq.targets.features import formats
from ptq.targets.record import Target

# comfy/ldm/flux/layers.py: SingleStreamBlock.linear1
ATTENTION_AND_MLP = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
# comfy/ldm/flux/layers.py: DoubleStreamBlock.img_attn.qkv
# comfy/ldm/modules/diffusionmodules/mmdit.py: JointBlock.x_block.attn.qkv
IMAGE_ATTENTION = ("attn.to_q", "attn.to_k", "attn.to_v")
# The same files: DoubleStreamBlock.txt_attn.qkv and JointBlock.context_block.attn.qkv
TEXT_ATTENTION = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
# comfy/ldm/modules/diffusionmodules/mmdit.py: JointBlock.x_block.attn2.qkv, in SD3.5 Medium
SECOND_ATTENTION = ("attn2.to_q", "attn2.to_k", "attn2.to_v")

COMFYUI = Target(
    "comfyui",
    "ComfyUI",
    export="comfyui",
    recipes=("fp8-comfyui",),
    accepts=formats("e4m3fn", "e5m2"),
    release="0.24",
    fused=(ATTENTION_AND_MLP, IMAGE_ATTENTION, TEXT_ATTENTION, SECOND_ATTENTION),
)
