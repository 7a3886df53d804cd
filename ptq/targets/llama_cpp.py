"""llama.cpp, and the programs built on it, such as Ollama. They read a GGUF file."""

import re

from ptq.numerics.ggml_types import GGML_TYPES, BlockType
from ptq.recipe.patterns import matches
from ptq.targets.features import Feature, formats
from ptq.targets.record import Target

ROUTERS = ("*.gate", "*.router", "*.router.*", "*.shared_expert_gate")
LLAMA_CPP = Target(
    "llama.cpp",
    "llama.cpp",
    export="gguf",
    recipes=(
        *("gguf-q8_0", "gguf-q6_k", "gguf-q5_k_m", "gguf-q4_k_m"),
        *("gguf-iq4_nl", "gguf-q4_0", "gguf-q3_k_m", "gguf-q2_k"),
    ),
    accepts=formats(*GGML_TYPES)
    | {Feature.FLOAT_INPUTS, Feature.WEIGHT_GROUPS, Feature.CHANNEL_SCALES, Feature.EMBEDDINGS}
    | {Feature.EXPERTS, Feature.OTHER_OPERATOR},  # GPT-2's Conv1D. Convolutions stay in float
    release="b9222",
    evidence="checked",
    in_float={
        "a router": ROUTERS,
        # A block's codes run along a row, and the converter transposes or permutes these rows.
        "a layer whose columns its converter rearranges": ("*.kv_b_proj", "*.linear_attn.out_proj"),
        "a tower for pictures or sound": (
            *("*vision*", "*visual*", "*audio*", "*multi_modal_projector*"),
        ),
    },
)

# The layers that llama-quantize gives more bits in its mixes (src/llama-quant.cpp). It does so in
# further cases, and for layers with other names. To leave those out only makes our files smaller.
_VALUES = ("*.v_proj", "*.qkv_proj", "*.attn.c_attn")
_DOWN = ("*.down_proj", "*.mlp.c_proj")
_OUTPUT = ("*.o_proj", "*.attn.c_proj")


def type_in_mix(mix: str, name: str, is_head: bool, blocks: int, queries_per_key: int) -> BlockType:
    """The type that llama-quantize gives a layer of a model with so many blocks.

    A row that the type's blocks do not divide gets `BlockType.for_width` of it.
    """
    usual = mix.removesuffix("_m")
    values, down, output = (
        any(matches(pattern, [name]) for pattern in each) for each in (_VALUES, _DOWN, _OUTPUT)
    )
    block = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else blocks
    eighth, are_keys_few = blocks // 8, queries_per_key >= 4
    is_favoured = not eighth <= block < 7 * blocks // 8 or (block - eighth) % 3 == 2
    more = {
        "q2_k": {"q4_k": values and are_keys_few, "q3_k": values or down or output},
        "q3_k_m": {
            "q5_k": (values and block < 2) or (down and block < blocks // 16),
            "q4_k": values or down or output,
        },
        "q4_0": {},
        "iq4_nl": {"q5_k": values and are_keys_few},
    }.get(mix, {"q6_k": (values or down) and is_favoured})
    own = next((kind for kind, applies in more.items() if applies), usual)
    return GGML_TYPES["q6_k" if is_head else own]
