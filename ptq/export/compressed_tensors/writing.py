"""Writing the folder that vLLM and transformers load."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from ptq.checkpoint.shards import write_shards
from ptq.equivalence import Verdict
from ptq.errors import listing, warn
from ptq.execution.batches import Batches, collected
from ptq.execution.patching import inference
from ptq.execution.precision import without_autocast
from ptq.execution.signature import dtype_name
from ptq.export import state
from ptq.export.compressed_tensors import rules
from ptq.export.compressed_tensors.checking import check_folder
from ptq.export.compressed_tensors.config import quantization_config
from ptq.export.compressed_tensors.layout import Layout
from ptq.files import PathLike
from ptq.models import kv_cache as caches
from ptq.models.companions import save_companions
from ptq.models.provenance import source_files
from ptq.models.streaming import bytes_when_loaded
from ptq.outputs import COMPRESSED_TENSORS, Output
from ptq.progress import bar
from ptq.recipe.settings import CacheSpec

_SHARD_BYTES = 2**28


def export_compressed_tensors(
    model: nn.Module,
    folder: PathLike,
    *,
    processor: Any = None,
    kv_cache: Batches | None = None,
    overwrite: bool = False,
) -> Verdict:
    """Write a folder for vLLM or transformers, and check it by loading it.

    `processor` is as in `save`. `kv_cache` is data to calibrate the scales of an FP8 KV cache on,
    in place of any that the recipe gave the model.
    """
    output = Output.at(folder, COMPRESSED_TENSORS, overwrite)
    return export_verified(model, output, processor, kv_cache, False)


@without_autocast()
def export_verified(
    model: nn.Module, output: Output, processor: Any, kv_cache: Batches | None, own_dtype: bool
) -> Verdict:
    """With `own_dtype`, float tensors keep the model's dtype, and not the published one."""
    rules.require_representable(model)
    output = output.checked(source_files(model))
    with _with_cache_scales(model, kv_cache):
        layout = Layout(model, own_dtype)
        rules.require_servable(layout)
        with output.written() as new:
            save_companions(model, processor, new)
            _write_config(layout, new / "config.json")
            _write_weights(layout, new)
            verdict = state.require_ok(check_folder(layout, new), output.path)
    rules.warn_of_limits(layout)
    if names := list(layout.kept_in_float32):
        warn(
            f"{listing(names, 3)} stay in float32, since {dtype_name(layout.dtype)} cannot hold "
            "them, and a server will round them. If smoothing changed them, calibrate with "
            "`server: vllm` in the recipe, which folds exactly."
        )
    return verdict


@contextmanager
def _with_cache_scales(model: nn.Module, batches: Batches | None) -> Iterator[None]:
    """While this is open, the model has a quantized KV cache that is calibrated on `batches`."""
    with ExitStack() as undo:
        if batches is not None:
            with caches.other_scales(model, CacheSpec(), {}), inference(model):
                data = bar("Calibrating the cache", collected(model, batches))
                scales = caches.calibrated_scales(model, CacheSpec(), data)
            undo.enter_context(caches.other_scales(model, CacheSpec(), scales))
        yield


def _write_config(layout: Layout, path: Path) -> None:
    def with_dtype(config: dict[str, Any]) -> dict[str, Any]:
        parts = {k: with_dtype(v) for k, v in config.items() if _is_config(v)}
        untied = {"tie_word_embeddings": False} if layout.embeddings else {}
        return config | parts | {"dtype": dtype_name(layout.dtype)} | untied

    config = with_dtype(json.loads(path.read_text(encoding="utf-8")))
    config["architectures"] = [type(layout.model).__name__]
    config |= _cache_heads(layout)
    config["quantization_config"] = quantization_config(layout)
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _cache_heads(layout: Layout) -> dict[str, int]:
    """The key that transformers needs to load a cache's scales, if the config lacks it.

    It came with grouped queries, so a model from before has as many heads of keys as of queries.
    """
    config = layout.model.config.get_text_config(decoder=True)
    if not layout.hooked_attentions or hasattr(config, "num_key_value_heads"):
        return {}
    return {"num_key_value_heads": config.num_attention_heads}


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and bool({"dtype", "tie_word_embeddings"} & value.keys())


def _write_weights(layout: Layout, folder: Path) -> None:
    """Write the shards, with an index if there are several."""
    groups = chain(layout.tensors(), layout.unloaded())
    numbered = "model-{index:05}-of-{count:05}.safetensors"
    files = write_shards(groups, folder / "model.safetensors", numbered, _SHARD_BYTES)
    if len(shards := set(files.values())) > 1:
        total = bytes_when_loaded([folder / name for name in shards], dtype=None)
        listed = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listed, indent=2))
