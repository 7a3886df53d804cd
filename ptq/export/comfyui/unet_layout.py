"""The layout of Stable Diffusion's UNets in ComfyUI 0.24.0. Nothing in them is fused.

The names are those of comfy/ldm/modules/diffusionmodules/openaimodel.py, and the families are in
comfy/supported_models.py.
"""

from collections.abc import Iterable

from ptq.export.comfyui.layouts import Config, Layout, Source, under

# ComfyUI tells the families apart by the first width, the text's width, linear projections and the
# width of the added conditions. The value is the width of a head; None stands for 8 heads.
_FAMILIES = {
    (320, 768, False, None): None,  # SD 1
    (320, 1024, True, None): 64,  # SD 2
    (320, 2048, True, 2816): 64,  # SDXL
    (384, 1280, True, 2560): 64,  # SDXL's refiner
}
_SETTINGS = {
    "act_fn": "silu",
    "attention_type": "default",
    "center_input_sample": False,
    "class_embed_type": None,
    "downsample_padding": 1,
    "dual_cross_attention": False,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "mid_block_scale_factor": 1,
    "norm_eps": 1e-5,
    "norm_num_groups": 32,
    "only_cross_attention": False,
    "resnet_time_scale_shift": "default",
    "time_embedding_act_fn": None,
    "time_embedding_type": "positional",
    "timestep_post_act": None,
}
_BLOCK_TYPES = {"DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"}
_BLOCK_TYPES |= {"UNetMidBlock2DCrossAttn", "UNetMidBlock2D"}

_TOP = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}


def unet(config: Config, names: Iterable[str]) -> Layout | None:
    """`names` are the model's modules. None if ComfyUI has no such UNet."""
    widths, text = config["block_out_channels"], config["cross_attention_dim"]
    added = config["projection_class_embeddings_input_dim"]
    family = (widths[0], text, config["use_linear_projection"], added)
    kinds = {*config["down_block_types"], *config["up_block_types"], config["mid_block_type"]}
    if not isinstance(text, int) or family not in _FAMILIES or not kinds <= _BLOCK_TYPES:
        return None
    head = _FAMILIES[family]
    heads = [width // head if head else 8 for width in widths]
    # diffusers' UNets keep the number of heads under this misleading key, once or for each level.
    given = config["attention_head_dim"]
    settings = _SETTINGS | {"attention_head_dim": given if [given] * len(heads) == heads else heads}
    if added:
        settings["addition_time_embed_dim"] = 256
    return Layout(_modules(list(names), len(widths)), settings=settings)


def _modules(names: list[str], levels: int) -> dict[str, Source]:
    """diffusers groups the layers by level and kind, where ComfyUI lists the steps as they run."""

    def step(ours: str, index: int) -> list[str]:
        return [f"{ours}.resnets.{index}", f"{ours}.attentions.{index}"]

    def steps(ours: str) -> list[list[str]]:
        count = sum(name.rpartition(".")[0] == f"{ours}.resnets" for name in names)
        return [step(ours, index) for index in range(count)]

    down, up = [], []
    for level in range(levels):
        down += steps(f"down_blocks.{level}")
        up += steps(f"up_blocks.{level}")
        if level < levels - 1:
            down.append([f"down_blocks.{level}.downsamplers.0"])
            up[-1].append(f"up_blocks.{level}.upsamplers.0")
    sequences = {
        **{f"input_blocks.{index}": members for index, members in enumerate(down, start=1)},
        "middle_block": [*step("mid_block", 0), "mid_block.resnets.1"],
        **{f"output_blocks.{index}": members for index, members in enumerate(up)},
    }
    modules = under("", "", _TOP)
    for sequence, members in sequences.items():
        for index, member in enumerate(member for member in members if member in names):
            modules |= under(f"{sequence}.{index}.", f"{member}.", _inside(member, names))
    return modules


def _inside(member: str, names: list[str]) -> dict[str, str]:
    if ".resnets." in member:
        return _RESNET
    if ".downsamplers." in member:
        return {"op": "conv"}
    # Attention and upsamplers have the same names inside. A processor holds an adapter's weights.
    own = (name.removeprefix(f"{member}.") for name in names if name.startswith(f"{member}."))
    return {name: name for name in own if ".processor" not in name}
