"""Verifying and running an exported folder, whatever its format: `--exported`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import Batch, device_of
from ptq.export import optimum
from ptq.export.compressed_tensors import rules, writing
from ptq.export.compressed_tensors.checking import check_folder
from ptq.export.compressed_tensors.layout import Layout
from ptq.export.compressed_tensors.reading import Export
from ptq.layers import parts_of
from ptq.models import compressed, kv_cache
from ptq.recipe.settings import CacheSpec


def format_of(folder: Path) -> str:
    if not folder.is_dir():
        hint = "For an ONNX file, use --onnx." if folder.exists() else ""
        raise PtqError(f"the export {folder} is not a folder. {hint}".strip())
    if writing.is_export(folder):
        compressed.require_installed()
        return "compressed-tensors"
    if optimum.is_export(folder):
        return "optimum"
    raise PtqError(f"{folder} is neither a compressed-tensors export nor an Optimum one")


def verify_exported(model: nn.Module, batches: Sequence[Batch], folder: Path) -> Verdict:
    """Check that the folder holds this model, as its consumer reads it."""
    if format_of(folder) == "optimum":
        return optimum.verify_folder(model, batches, folder)
    rules.require_representable(model)
    with _with_its_cache_scales(model, folder):
        layout = Layout(model)
        rules.require_servable(layout)
        return check_folder(layout, folder, batches)


def load_exported(model: nn.Module, folder: Path) -> nn.Module:
    """What the consumer's loader makes of the folder. `model` is the checkpoint that it is from.

    Optimum cannot be installed beside ptq, so its graphs are run in ONNX Runtime as it runs them.
    """
    if format_of(folder) == "optimum":
        return optimum.runner(model, folder)
    rules.require_representable(model)
    export = Export(Layout(model), folder)
    rounding = (name for name, layer in export.layers.items() if parts_of(layer).inputs.rounds)
    stacks = set(map(export.layout.stack_of, rounding))
    if flattered := [stack for stack in export.stacked_on_loading if stack in stacks]:
        warn(
            f"transformers leaves the inputs of experts in float ({listing(flattered, 2)}), "
            "so this score is better than a server's. Without --exported they are quantized."
        )
    return export.loaded().to(device_of(model))


def _with_its_cache_scales(model: nn.Module, folder: Path) -> ExitStack:
    """Give the model the cache scales that `--kv-cache` added to the folder, if it has none."""
    export, scales = Export(Layout(model), folder), {}
    if kv_cache.cache_scales(model) or not export.config.get("kv_cache_scheme"):
        return ExitStack()
    for name in kv_cache.attentions(model):
        keys = (f"{export.layout.naming.module(name)}.{side}_scale" for side in "kv")
        k, v = map(export.stored.get, keys)
        if k and v:
            scales[name] = k()[0].to(device_of(model)), v()[0].to(device_of(model))
    return kv_cache.quantize_caches(model, CacheSpec(), scales)
