"""Tiny mixtures of experts, one of each family."""

import transformers as hf
from torch import nn

from ptq.layers import quant_layers
from tests.test_architectures import ARCHITECTURES

FAMILIES = ["Mixtral", "Qwen3Moe", "DeepseekV2", "DeepseekV3", "Llama4", "GptOss"]
KINDS = ["Mixtral", "Llama4"]  # one that is given its routes, and one whose tokens are presorted


def mixture(family, **changes):
    """With one block, unless `changes` asks for more."""
    cls = getattr(hf, f"{family}ForCausalLM")
    keys = ARCHITECTURES[cls.__name__] | {"num_hidden_layers": 1}
    keys |= {"first_k_dense_replace": 0} if "first_k_dense_replace" in keys else {}
    model = cls(cls.config_class(**keys | changes)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # they start at zero, which would hide a lost one
            nn.init.normal_(parameter, std=0.1)
    return model


def expert_layers(model):
    return {name: layer for name, layer in quant_layers(model).items() if ".experts." in name}
