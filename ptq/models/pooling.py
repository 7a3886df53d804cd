"""A sentence encoder's pooling, as the files of its sentence-transformers folder describe it."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.errors import PtqError, explained, warn
from ptq.models import hub
from ptq.models.hugging_face import has_companions
from ptq.models.published import sources_of

TOKEN_STATES = "last_hidden_state"
"""The output that is pooled."""

_MODULES = "modules.json"
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_FILES_BY_KIND = {"Pooling": ("config.json",), "Normalize": ()}  # those that have fewer
# Each mode, with the key that turns it on in older configs. Several are joined in this order.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    steps: list[Step]
    """What follows the pooling itself: dense layers and normalization."""

    def __call__(self, states: Tensor, real: Tensor) -> Tensor:
        """Embeddings of [samples, tokens, channels] states, over the tokens where `real` holds."""
        states, real = states.cpu().double(), real.cpu()
        embeddings = torch.cat([_pooled(states, real, mode) for mode in self.modes], dim=1)
        with explained("the model's Dense module does not fit its pooling", RuntimeError):
            for step in self.steps:
                embeddings = step(embeddings)
        return embeddings


def _pooled(states: Tensor, real: Tensor, mode: str) -> Tensor:
    positions = real * torch.arange(1, real.shape[1] + 1)  # from 1, with 0 at padding
    if mode in ("cls", "lasttoken"):
        chosen = (real.int() if mode == "cls" else positions).argmax(dim=1)
        return states[torch.arange(len(states)), chosen]
    if mode == "max":
        return states.where(real[..., None], -1e9).amax(dim=1)
    weights = (positions if mode == "weightedmean" else real)[..., None].double()
    total = weights.sum(dim=1).clamp(min=1)
    summed = (states.where(real[..., None], 0) * weights).sum(dim=1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def pooling_of(*models: Any) -> Pooling | None:
    """The pooling of the first model that has one. None, with a warning, if it is unsupported."""
    files = next(filter(None, map(pooling_files, models)), None)
    try:
        with explained("its sentence-transformers files cannot be read"):
            return _read(files) if files else None
    except PtqError as error:
        warn(f"no embedding cosine for this model: {error}")
        return None


def save_pooling(model: nn.Module, folder: Path) -> None:
    """Copy the model's sentence-transformers files, if it has any, into the folder."""
    for name, path in pooling_files(model).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _read(files: dict[str, Path]) -> Pooling | None:
    modes, steps = list[str](), list[Step]()
    for module in json.loads(files[_MODULES].read_bytes()):
        kind = module["type"].rpartition(".")[2]
        own = {n: files[key] for n in _MODULE_FILES if (key := _inside(module, n)) in files}
        if kind in ("Pooling", "Dense") and "config.json" not in own:
            raise PtqError(f"{_inside(module, 'config.json')} is missing")
        if kind == "Pooling" and not modes:
            modes = _modes(json.loads(own["config.json"].read_bytes()))
        elif kind == "Dense" and modes:
            steps.append(_dense(own))
        elif kind == "Normalize" and modes:
            steps.append(F.normalize)
        elif kind not in ("Transformer", "Dropout"):
            raise PtqError(f"ptq cannot run the module {module['type']} of its {_MODULES}")
    return Pooling(modes, steps) if modes else None


def _modes(config: dict[str, Any]) -> list[str]:
    older = {key: mode for mode, key in _MODES.items()}
    keys = dict.fromkeys([*older, *(key for key in config if key.startswith("pooling_mode_"))])
    modes = config.get("pooling_mode") or [older.get(key, key) for key in keys if config.get(key)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not _MODES.keys() >= set(modes):
        raise PtqError(f"its pooling modes are {modes}, and ptq knows {', '.join(_MODES)}")
    return modes


def _dense(files: dict[str, Path]) -> Step:
    config = json.loads(files["config.json"].read_bytes())
    name = config.get("activation_function", "torch.nn.Tanh")
    # Only torch's own activations, because a model's files must not choose code to import.
    if not name.startswith("torch.nn.") or config.get("use_residual"):
        what = "a residual" if config.get("use_residual") else f"the activation {name}"
        raise PtqError(f"ptq cannot run a Dense module with {what}")
    activation = getattr(nn, name.rpartition(".")[2])().double().eval()
    if "model.safetensors" in files:
        tensors = load_file(files["model.safetensors"])
    elif "pytorch_model.bin" in files:
        tensors = torch.load(files["pytorch_model.bin"], map_location="cpu", weights_only=True)
    else:
        raise PtqError("its Dense module has no weights")
    weight, bias = tensors["linear.weight"].double(), tensors.get("linear.bias")
    return lambda x: activation(F.linear(x, weight, None if bias is None else bias.double()))


def _inside(module: dict[str, Any], name: str) -> str:
    """The name, within the model's folder, of one of a module's files."""
    path = PurePosixPath(module["path"].replace("\\", "/"), name)
    if path.is_absolute() or ".." in path.parts:
        raise PtqError(f"its {_MODULES} names {module['path']}, which is outside its folder")
    return str(path)


def pooling_files(model: Any) -> dict[str, Path]:
    """The model's sentence-transformers files by name. Empty for any other kind of model."""
    if not has_companions(model):
        return {}
    for source in sources_of(model):
        with explained(f"cannot read the {_MODULES} of {source}, or the files that it lists"):
            if (index := _fetch(model, source, _MODULES)) is None:
                continue
            # A module with no folder of its own is the transformer, whose files are the model's.
            modules = [m for m in json.loads(index.read_bytes()) if PurePosixPath(m["path"]).parts]
            names = [_MODULES, *_SETTINGS]
            for module in modules:
                own = _FILES_BY_KIND.get(module["type"].rpartition(".")[2], _MODULE_FILES)
                names += [_inside(module, name) for name in own]
            return {name: path for name in names if (path := _fetch(model, source, name))}
    return {}


def _fetch(model: Any, source: str, name: str) -> Path | None:
    """A file from the model's folder or hub repository, or None if there is no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if os.path.exists(source):
        return path if (path := Path(hub.local_folder(source) or source, name)).is_file() else None
    if not hub.is_downloaded(source):  # a folder that no longer exists
        return None
    repository, revision = hub.split(source)
    # None unless the cache knows either way.
    cached = try_to_load_from_cache(repository, name, revision=revision)
    # Only a model without a head can be pooled, so the hub is not asked about the others.
    if cached is None and model.base_model is model:
        try:
            cached = hf_hub_download(repository, name, revision=revision)
        except EntryNotFoundError as error:
            # A mirror's plain 404 is raised as if the hub were out of reach, with it as the cause.
            responses = (getattr(each, "response", None) for each in (error, error.__cause__))
            if any(r is not None and r.status_code == 404 for r in responses):
                return None
            if name == _MODULES:
                warn("the hub is out of reach, so the model is not taken for a sentence encoder")
            elif name not in _SETTINGS:
                raise
    return Path(cached) if isinstance(cached, str) else None
