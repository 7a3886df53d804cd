"""Loading, describing and rebuilding transformers models, with their tokenizers and processors."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ptq.errors import PtqError, cause, explained, listing
from ptq.layers import QuantLayer
from ptq.layers.geometry import stock_class
from ptq.layers.records import record_of
from ptq.recipe.settings import Strict


class Architecture(Strict):
    """What rebuilds a model from its config.json, without its weights."""

    name: str
    """A class in transformers, or in the model's remote code."""
    remote_code: bool = False
    # Not any string: transformers takes others for the names of kernels to download.
    attention: Literal["eager", "sdpa"] | None = None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' own load reports; ptq words what matters in them."""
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


def load_pretrained(source: str, dtype: torch.dtype | str, trust_remote_code: bool) -> nn.Module:
    """The model as it was saved: the class that its config names, with no weight left random."""
    with _quiet(), explained(f"cannot load the model {source!r}"):
        config = _config(source, trust_remote_code)
        if getattr(config, "quantization_config", None):
            raise PtqError(f"{source} is already quantized. Start from the float model.")
        name = (config.architectures or ["AutoModel"])[0]
        model, info = _model_class(config, name, source, trust_remote_code).from_pretrained(
            source, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if missing := sorted(info["missing_keys"]):
        raise PtqError(
            f"{source} has no weights for {listing(missing)}, so {type(model).__name__} would "
            "get random ones. Check `architectures` in its config.json."
        )
    return model


def _config(source: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(source) from None
        raise
    except OSError as error:
        if os.path.isdir(source):
            raise
        raise PtqError(
            f"the model {source!r} is not a local folder, and the hub did not supply it: "
            f"{cause(error.__cause__ or error)[:200]}"
        ) from error


def _needs_trust(source: str) -> PtqError:
    return PtqError(
        f"{source} needs code of its own to load. Read that code, and if you trust it, pass "
        "--trust-remote-code (in Python, trust_remote_code=True)."
    )


def _model_class(config: Any, name: str, source: str, trust_remote_code: bool) -> Any:
    import transformers

    own = getattr(transformers, name, None)
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    for auto, target in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
            if trust_remote_code:
                return getattr(transformers, auto)
            if not is_model:
                raise _needs_trust(source)
    if not is_model and name != "AutoModel":
        raise PtqError(f"{source} is a {name}, which this version of transformers does not have")
    return own


def load_processor(source: str, model: Any, trust_remote_code: bool, offline: bool = False) -> Any:
    """The tokenizer or image processor that makes the model's main input."""
    import transformers

    images = getattr(model, "main_input_name", None) == "pixel_values"
    auto: Any = transformers.AutoImageProcessor if images else transformers.AutoTokenizer
    what = "image processor" if images else "tokenizer"
    with _quiet(), explained(f"cannot load the {what} of {source!r}"):
        processor = auto.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=offline
        )
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not images and len(processor) <= len(set(processor.all_special_ids)):
        raise PtqError(f"{source} has no tokenizer files. Add them, or pass a file of tensors.")
    return processor


def own_processor(model: nn.Module) -> Any:
    """The one that the model was loaded beside, if it is on this machine."""
    with suppress(PtqError):  # a model built from a config has none
        if source := getattr(model, "name_or_path", None):
            return load_processor(source, model, False, offline=True)
    return None


def load_compressed(folder: Path, like: Any) -> nn.Module:
    """A compressed-tensors export, as transformers loads it, with its weights unpacked."""
    with _quiet(), redirect_stderr(io.StringIO()), explained("transformers cannot load the export"):
        loaded = type(like).from_pretrained(folder, dtype="auto")
        loaded.hf_quantizer.compressor.decompress_model(loaded)
    return loaded


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def is_causal_language_model(model: Any) -> bool:
    return (
        is_transformers_model(model)
        and model.can_generate()
        and not getattr(model.config, "is_encoder_decoder", False)
    )


def describe(model: Any) -> Architecture | None:
    """How to rebuild the model; None if its config would build something else."""
    home = type(model).__module__.partition(".")[0]
    if not is_transformers_model(model) or home not in ("transformers", "transformers_modules"):
        return None
    attention = model.config._attn_implementation
    architecture = Architecture(
        name=type(model).__name__,
        remote_code=home != "transformers",
        attention=attention if attention in ("eager", "sdpa") else None,
    )
    config = type(model.config).from_dict(model.config.to_dict())
    with _quiet(), torch.device("meta"):
        stock = type(model)._from_config(config, attn_implementation=architecture.attention)
    merged = dict.fromkeys(record_of(model).folded_norms)
    return architecture if _structure(stock) | merged == _structure(model) | merged else None


def _structure(model: nn.Module) -> dict[str, Any]:
    """Each module's class, and each layer's shape, whether it is quantized or not."""
    structure: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            structure[name] = sorted(module.geometry.shape)
        elif stock_class(module):
            structure[name] = sorted(module.get_parameter("weight").shape)
        else:
            structure[name] = type(module), [p.shape for p in module.parameters(recurse=False)]
    return structure


def save_companions(model: Any, processor: Any, folder: Path) -> None:
    """Write the config, the generation config and the tokenizer or processor."""
    with _quiet():
        if is_transformers_model(model):
            if not type(model).__module__.startswith("transformers.") and model.is_remote_code():
                from transformers.dynamic_module_utils import custom_object_save

                custom_object_save(model, folder, config=model.config)
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.to_json_file(folder / "generation_config.json")
        if processor is not None:
            processor.save_pretrained(folder)


def rebuild(
    folder: Path, architecture: Architecture, dtype: torch.dtype | None, trust_remote_code: bool
) -> nn.Module:
    """The model of a checkpoint's config.json, with its weights allocated but never touched."""
    from transformers import GenerationConfig
    from transformers.initialization import no_init_weights

    if architecture.remote_code and not trust_remote_code:
        raise _needs_trust(str(folder))
    with _quiet(), explained(f"cannot build the model from {folder / 'config.json'}"):
        config = _config(str(folder), architecture.remote_code)
        cls = _model_class(config, architecture.name, str(folder), architecture.remote_code)
        options = {"dtype": dtype, "attn_implementation": architecture.attention}
        with no_init_weights():
            if architecture.remote_code:
                model = cls.from_config(config, trust_remote_code=True, **options)
            else:
                model = cls._from_config(config, experts_implementation=None, **options)
        if (folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    return model
