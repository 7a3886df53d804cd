"""Saving a quantized model as a checkpoint."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

import ptq
from ptq.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    StoredEmbedding,
    StoredFile,
    StoredLayer,
    read_manifest,
)
from ptq.checkpoint.shards import write_shards
from ptq.errors import PtqError, explained
from ptq.execution.paging import is_paged, paged_in
from ptq.execution.signature import dtype_name
from ptq.files import PathLike, check_writable, refuse_overwriting, staged
from ptq.layers import quant_embeddings, quant_layers
from ptq.layers.embedding import embedding_records
from ptq.layers.records import record_of
from ptq.models.architecture import describe, save_companions

# Not model.safetensors: transformers would load that, and give the quantized layers random weights.
TENSOR_FILE = "ptq.safetensors"
RECIPE_FILE = "recipe.yaml"
_SHARD_BYTES = 2**31


def save(model: nn.Module, folder: PathLike, *, processor: Any = None) -> None:
    """Write a quantized model as a checkpoint, atomically.

    `processor` is the tokenizer or image processor to store with it. By default, the files that
    a transformers model was loaded beside are copied, if they are on this machine.
    """
    folder = Path(folder).expanduser()
    layers, record = quant_layers(model), record_of(model)
    check_destination(folder)
    dtypes = {name: dtype_name(m.float_dtype) for name, m in quant_embeddings(model).items()}
    embeddings = {
        name: StoredEmbedding(**dict(own), dtype=dtypes[name])
        for name, own in embedding_records(model).items()
    }
    tensors, tied = _tensors(model)
    architecture = None if record.provenance.from_function else describe(model)

    with staged(folder) as new, explained(f"cannot write {folder}"):
        new.mkdir()
        save_companions(model, processor, new)
        if record.recipe is not None:
            (new / RECIPE_FILE).write_text(yaml.safe_dump(record.recipe, sort_keys=False), "utf-8")
        others = sorted(p.relative_to(new).as_posix() for p in new.rglob("*") if p.is_file())
        each = ({name: paged_in(tensor)} for name, tensor in tensors.items())
        most = _SHARD_BYTES // (8 if is_paged(model) else 1)
        files = write_shards(each, new / TENSOR_FILE, "ptq-{index:05}.safetensors", most)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            ptq_version=ptq.__version__,
            architecture=architecture,
            layers={
                name: StoredLayer(**dict(layer.record), dtype=dtype_name(layer.float_dtype))
                for name, layer in layers.items()
            },
            embeddings=embeddings,
            tied=tied,
            tensor_files={
                name: StoredFile.of(new / name) for name in dict.fromkeys(files.values())
            },
            other_files=tuple(others),
            **dict(record),
        )
        fields = {"format_version": FORMAT_VERSION} | manifest.model_dump(mode="json")
        (new / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
        _keep_users_files(folder, new)


def check_destination(folder: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail early if a checkpoint may not be written to `folder`.

    An existing folder is replaced only if it is empty or a checkpoint, and only if none of that
    checkpoint's files is among `inputs`.
    """
    check_writable(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        try:
            manifest = read_manifest(folder)
        except PtqError as error:
            raise PtqError(f"will not replace {folder}: {error}. Choose another folder.") from None
        refuse_overwriting((folder / name for name in manifest.own_files), inputs)
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise PtqError(f"will not replace {folder}, as it is the working directory or holds it")


def _tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Every parameter and buffer once, by name; and for tied ones, each alias's stored name."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise PtqError(f"cannot save {name or 'the model'}: it has extra, non-tensor state")
    tensors: dict[str, Tensor] = {}
    first_names: dict[Any, str] = {}
    tied = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        key = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
        if key in first_names:
            tied[name] = first_names[key]
            continue
        first_names[key] = name
        tensors[name] = tensor
    return tensors, tied


def _keep_users_files(old: Path, new: Path) -> None:
    """Carry over whatever the user put into the checkpoint that is being replaced."""
    if not (old / MANIFEST).is_file():
        return
    ours = read_manifest(old).own_files
    for path in old.rglob("*"):
        name = path.relative_to(old).as_posix()
        if name in ours or (path.is_dir() and not path.is_symlink()):
            continue
        if (new / name).exists():
            raise PtqError(f"will not overwrite {path}, which ptq did not write. Move it first.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, new / name, follow_symlinks=False)
        except OSError:  # a file system without hard links
            shutil.copy2(path, new / name, follow_symlinks=False)
