"""What a transformers model is for, going by the Auto classes that build it."""

from typing import Any


def has_head(model: Any, head: str) -> bool:
    """Whether the model's class is listed for `head`, such as CAUSAL_LM for AutoModelForCausalLM.

    A model with code of its own names its Auto classes in its config, which is not read here.
    """
    from transformers.models.auto import modeling_auto

    listed = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").values()
    names = {name for each in listed for name in ([each] if isinstance(each, str) else each)}
    return any(cls.__name__ in names for cls in type(model).__mro__)
