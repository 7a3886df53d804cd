"""Saving a quantized model as a checkpoint."""

import json
from contextlib import suppress
from typing import Any

import yaml
from torch import Tensor, nn

from ptq.checkpoint import origins
from ptq.checkpoint.buffer_state import buffer_state
from ptq.checkpoint.manifest import (
    FORMAT_VERSION,
    Manifest,
    StoredEmbedding,
    StoredFile,
    StoredLayer,
    read_manifest,
)
from ptq.checkpoint.shards import write_shards
from ptq.errors import PtqError, explained, warn
from ptq.execution.paging import is_paged, paged_in
from ptq.execution.signature import dtype_name, without_samples
from ptq.files import PathLike
from ptq.layers import quant_embeddings, quant_layers
from ptq.layers.embedding import embedding_records
from ptq.layers.records import record_of
from ptq.models.architecture import describe
from ptq.models.companions import save_companions
from ptq.models.hugging_face import is_transformers_model
from ptq.models.provenance import model_files, public_name
from ptq.outputs import CHECKPOINT, MANIFEST, Output, digests_in
from ptq.version import __version__

# Not model.safetensors: transformers would load that, and give the quantized layers random weights.
TENSOR_FILE = "ptq.safetensors"
RECIPE_FILE = "recipe.yaml"
_SHARD_BYTES = 2**31


def save(
    model: nn.Module, folder: PathLike, *, processor: Any = None, overwrite: bool = False
) -> None:
    """Write a quantized model as a checkpoint, atomically.

    `processor` is the tokenizer or image processor to store with it. By default, the files that
    a transformers model was loaded beside are copied, if they are on this machine. An earlier
    checkpoint in `folder` is replaced; any other file that is in the way needs `overwrite`.
    """
    write_checkpoint(model, Output.at(folder, CHECKPOINT, overwrite), processor)


def write_checkpoint(model: nn.Module, output: Output, processor: Any = None) -> None:
    layers, record = quant_layers(model), record_of(model)
    _refuse_records_of_parts(model)
    source = record.provenance.source
    output = output.checked(model_files(source or ""))
    dtypes = {name: dtype_name(m.float_dtype) for name, m in quant_embeddings(model).items()}
    embeddings = {
        name: StoredEmbedding(**dict(own), dtype=dtypes[name])
        for name, own in embedding_records(model).items()
    }
    tensors, tied = _tensors(model)
    architecture = None if record.provenance.from_function else describe(model)

    hub_id = public_name(record.provenance)
    origin = record.provenance.model_copy(update={"source": hub_id, "on_the_hub": bool(hub_id)})
    signature = record.signature and without_samples(
        record.signature, model, is_transformers_model(model)
    )
    public = record.model_copy(update={"provenance": origin, "signature": signature})

    page, earlier = output.path / "report.html", None
    with suppress(PtqError):
        earlier = read_manifest(output.path).digests if page.exists() else None

    with output.written() as new, explained(f"cannot write {output.path}"):
        save_companions(model, processor, new)
        if record.recipe is not None:
            (new / RECIPE_FILE).write_text(yaml.safe_dump(record.recipe, sort_keys=False), "utf-8")
        others = digests_in(new)
        each = ({name: paged_in(tensor)} for name, tensor in tensors.items())
        most = _SHARD_BYTES // (8 if is_paged(model) else 1)
        files = write_shards(each, new / TENSOR_FILE, "ptq-{index:05}.safetensors", most)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            ptq_version=__version__,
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
            written=others,
            buffer_state=buffer_state(model),
            **dict(public),
        )
        fields = {"format_version": FORMAT_VERSION} | manifest.model_dump(mode="json")
        (new / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
    if earlier != manifest.digests and page.exists():
        warn(f"{page} is of an earlier checkpoint. Run ptq report again, or delete it.")
    if source and not hub_id:
        origins.remember(manifest.digests, source)


def _refuse_records_of_parts(model: nn.Module) -> None:
    """Raise if a part was quantized alone, in a way that only that part's record can restore."""
    for name, part in model.named_modules():
        record = record_of(part)
        added = record.kv_cache or record.attention or record.rewritten
        if name and (record.folded_norms or record.unstacked_experts or added):
            raise PtqError(
                f"{name} was quantized on its own, and the whole model would not load again. "
                f"Save that part alone, or quantize the whole with `include: {name}.*`."
            )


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
