"""Loading transformers models."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, explained, listing, needing
from ptq.execution.batches import graph_inputs, is_graph
from ptq.models import hub
from ptq.models.prequantized import refuse_dropped_tensors, refuse_quantized
from ptq.models.stored_files import find_file, not_supplied

_ONLY_FOR_TRAINING = ("masked_spec_embed", "mask_token")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' logging. ptq reports the problems that matter in its own words."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def from_pretrained(cls: Any, source: str, **options: Any) -> Any:
    """`cls.from_pretrained`, for a source that may name a revision."""
    repository, revision = hub.split(source)
    options |= {"revision": revision} if revision else {}
    try:
        return cls.from_pretrained(repository, **options)
    except ImportError as error:
        if "torchvision" not in str(error).lower():
            raise
        with needing("vision", f"{source} uses torchvision, so it"):
            raise


def load_pretrained(source: str, dtype: torch.dtype | str, trust_remote_code: bool) -> nn.Module:
    """Load a float model as the class that its config names. No weight may be left random.

    A missing pooler is removed, and a missing weight that only training uses is set to zero. Any
    other missing weight is an error.
    """
    model, missing = load_incomplete(source, dtype, trust_remote_code)
    if missing:
        raise PtqError(
            f"{source} has no weights for {listing(missing)}, so {type(model).__name__} would "
            "get random ones. Check `architectures` in its config.json."
        )
    return model


def load_incomplete(
    source: str,
    dtype: torch.dtype | str,
    trust_remote_code: bool,
    auto_class: str | None = None,
    **config_changes: Any,
) -> tuple[Any, list[str]]:
    """Load a float model without any adapter, and return it with the names of its random weights.

    `auto_class` is an Auto class, to use in place of the class that the config names.
    """
    import transformers

    with quiet(), explained(f"cannot load the model {source!r}"):
        config = config_of(source, trust_remote_code)
        refuse_quantized(source)
        name = (config.architectures or ["AutoModel"])[0]
        options = config_changes | {"dtype": dtype, "trust_remote_code": trust_remote_code}
        if find_file(source, "adapter_config.json"):
            # transformers would attach the adapter, and report its keys instead of the model's.
            # No option turns that off, so have it look for the adapter where there is none.
            options["adapter_kwargs"] = {"subfolder": "no-adapter"}
        if auto_class:
            cls, options["ignore_mismatched_sizes"] = getattr(transformers, auto_class), True
        else:
            cls = model_class(config, name, source, trust_remote_code)
        model, info = from_pretrained(cls, source, output_loading_info=True, **options)
    model.name_or_path = source  # with its revision
    refuse_dropped_tensors(source, model, info["unexpected_keys"])
    if auto_class:
        model.config.architectures = [type(model).__name__]
    missing = sorted({*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])})
    if any(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, [n for n in missing if not n.startswith("pooler.")]
    for name in [name for name in missing if name.endswith(_ONLY_FOR_TRAINING)]:
        nn.init.zeros_(model.get_parameter(name))
        missing.remove(name)
    return model, missing


def config_of(source: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return from_pretrained(AutoConfig, source, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise needs_trust(source) from None
        raise
    except OSError as error:
        if os.path.isdir(source):
            raise
        raise not_supplied(source, error) from error


def needs_trust(source: str) -> PtqError:
    """The error for a model that cannot load without --trust-remote-code."""
    return PtqError(
        f"{source} needs code of its own to load. Read that code, and if you trust it, pass "
        "--trust-remote-code (in Python, trust_remote_code=True)."
    )


def model_class(config: Any, name: str, source: str, trust_remote_code: bool) -> Any:
    """The class that loads the architecture `name`. For trusted remote code, an Auto class."""
    import transformers

    own = getattr(transformers, name, None)
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    for auto, target in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
            if trust_remote_code:
                return getattr(transformers, auto)
            if not is_model:
                raise needs_trust(source)
    if not is_model and name != "AutoModel":
        raise PtqError(f"{source} is a {name}, which this version of transformers does not have")
    return own


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def has_companions(model: nn.Module) -> bool:
    """Whether a config, a tokenizer or a processor may lie where the model came from."""
    return is_transformers_model(model) or is_graph(model)


def class_name(model: Any) -> str:
    """The name that says what a model is for. A graph with a head has it from its config."""
    if is_graph(model) and model.base_model is None:
        return str((getattr(model.config, "architectures", None) or ["ONNX graph"])[0])
    return "ONNX graph" if is_graph(model) else type(model).__name__


def is_causal_language_model(model: Any) -> bool:
    if is_graph(model):
        has_past = any(name.startswith("past") for name in graph_inputs(model))
        decodes = has_past or class_name(model).endswith(("ForCausalLM", "LMHeadModel"))
    else:
        decodes = is_transformers_model(model) and model.can_generate()
    return decodes and not getattr(model.config, "is_encoder_decoder", False)
