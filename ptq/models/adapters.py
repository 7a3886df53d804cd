"""Merging a peft adapter, such as a LoRA, into the model that it was trained on."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained, listing, needing
from ptq.models import hub, hugging_face
from ptq.models.stored_files import find_file, find_weights, read_json
from ptq.progress import log

CONFIG = "adapter_config.json"
MERGED_FROM = "_ptq_adapter"
"""The attribute of a merged model that holds its adapter's folder or hub id."""

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DIFFUSERS_WEIGHTS = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
# An adapter for one of these tasks brings a head that its base may not have.
_CLASSES_WITH_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def has_adapter(source: str) -> bool:
    """Whether the folder or hub id holds a peft adapter. Raises for one that cannot be merged."""
    if find_file(source, CONFIG):
        return True
    refuse_adapter_files(source)
    return False


def refuse_adapters_below(source: str) -> None:
    """Raise for a model with an adapter in a subfolder: either of them could be the one meant."""
    folder = Path(os.path.expanduser(source))
    inner = sorted(folder.glob(f"*/{CONFIG}")) if folder.is_dir() else []
    if inner and not (folder / CONFIG).is_file():
        raise PtqError(
            f"the adapter {inner[0].parent} would not be merged. To merge it, pass it as --model. "
            f"To quantize {source} without it, move it out of that folder."
        )


def refuse_adapter_files(source: str, subfolder: str = "") -> None:
    """Raise if there is an adapter in a place where it would not be merged."""
    for name in (*_WEIGHTS, *_DIFFUSERS_WEIGHTS):
        if find_file(source, name, subfolder):
            raise PtqError(
                f"cannot merge the adapter {Path(source, subfolder, name)}: that needs a "
                f"transformers model, and the adapter's {CONFIG}. Merge it and save the model "
                "first (in diffusers, with fuse_lora), or move it away."
            )


def base_of(source: str) -> str:
    """The folder or hub id of an adapter's base: `source` itself, if it holds a model's weights."""
    if find_file(source, "config.json") and find_weights(source):
        return source
    config = read_json(source, CONFIG) or {}
    base = config.get("base_model_name_or_path")
    advice = "Put the adapter's files into the folder of its base."
    if not base or not isinstance(base, str):
        raise PtqError(f"the {CONFIG} of {source} names no base model. {advice}")
    # A relative path starts from wherever the adapter was trained, often the folder that holds it.
    starts = [Path(), *([Path(source).absolute().parent] if Path(source).is_dir() else [])]
    for folder in (start / os.path.expanduser(base) for start in starts):
        if (folder / "config.json").is_file():
            return str(folder)
    if (revision := config.get("revision")) not in (None, "main") and hub.is_id(base):
        base = hub.at_revision(base, str(revision))
    try:
        found = find_file(base, "config.json")
    except PtqError as error:
        raise PtqError(f"cannot find the base of the adapter {source}: {error}. {advice}") from None
    if not found:
        raise PtqError(f"cannot find {base}, the base of the adapter {source}. {advice}")
    return base


def load_merged(source: str, dtype: torch.dtype | str, trust_remote_code: bool) -> nn.Module:
    """Load an adapter's base as a float model, and merge the adapter into its weights."""
    with needing("lora", f"{source} holds an adapter ({CONFIG}), and merging it"):
        import peft
    base = base_of(source)
    if base != source and (find_file(base, CONFIG) or find_file(base, "ptq.json")):
        raise PtqError(
            f"{base}, the base of the adapter {source}, is quantized or has an adapter of its own"
        )
    if not any(find_file(source, name) for name in _WEIGHTS):
        raise PtqError(f"the adapter {source} has no {_WEIGHTS[0]}")
    log.info(f"Merging the adapter {source} into {base}")
    failure = f"cannot merge the adapter {source} into {base}"
    repository, revision = hub.split(source)
    with hugging_face.quiet(), warnings.catch_warnings(), explained(failure):
        warnings.filterwarnings("ignore", module="peft")  # its advice is for training
        config: Any = peft.PeftConfig.from_pretrained(repository, revision=revision)
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise PtqError(f"{failure}: a {config.peft_type.value} adapter changes no weights")
        tensors = peft.load_peft_weights(repository, device="cpu", revision=revision)
        model, missing = hugging_face.load_incomplete(
            base, dtype, trust_remote_code, **_head_options(source, config, tensors)
        )
        _fit_vocabulary(model, tensors)
        for name in missing:  # NaN marks them, until the adapter supplies them
            model.state_dict()[name].fill_(torch.nan)
        wrapped = peft.PeftModel.from_pretrained(
            model, repository, revision=revision, torch_device="cpu", strict_adapter_check="error"
        )
        _untie_adapted_weights(wrapped)
        model = wrapped.merge_and_unload(safe_merge=True)
    state = model.state_dict()
    if lacking := [name for name in missing if state[name].isnan().any()]:
        raise PtqError(f"{failure}: neither has weights for {listing(lacking)}")
    vars(model).pop("peft_config", None)
    vars(model)[MERGED_FROM] = source
    # `name_or_path` is where the tokenizer or processor is read from.
    own_processor = any(find_file(source, name) for name in _PROCESSOR_FILES)
    model.name_or_path = source if own_processor else base
    return model.requires_grad_().eval()


def _head_options(source: str, config: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The class and the labels to load the base with, if the adapter brings a head of its own."""
    auto = _CLASSES_WITH_HEADS.get(getattr(config.task_type, "value", config.task_type))
    rows = [len(t) for name, t in tensors.items() if t.dim() == 2 and "lora_" not in name]
    if auto is None or not rows:
        return {}
    # The head's last layer, with one row for each label, is the smallest matrix saved whole.
    options: dict[str, Any] = {"auto_class": auto, "num_labels": min(rows)}
    if len(labels := (read_json(source, "config.json") or {}).get("id2label", ())) == min(rows):
        options["id2label"] = {int(index): label for index, label in labels.items()}
        options["label2id"] = {label: int(index) for index, label in labels.items()}
    return options


def _fit_vocabulary(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Resize the embeddings to the adapter's copy of them, if it was trained with added tokens."""
    for name, module in model.named_modules():
        for ending in ("weight", "base_layer.weight") if isinstance(module, nn.Embedding) else ():
            saved = tensors.get(f"base_model.model.{name}.{ending}", module.weight)
            if len(saved) != len(module.weight) and module is model.get_input_embeddings():
                model.resize_token_embeddings(len(saved), mean_resizing=False)
                return


def _untie_adapted_weights(model: nn.Module) -> None:
    """Give each adapted layer its own weight, so that merging changes no layer tied to it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            for name, parameter in list(layer.named_parameters(recurse=False)):
                if holders[id(parameter)] > 1:
                    setattr(layer, name, nn.Parameter(parameter.detach().clone()))
