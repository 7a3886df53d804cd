"""Checking a folder against the model: its tensors, each layer, and the model in lockstep."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, Verdict, relative_l2
from ptq.equivalence.readback import check_consumer, check_equal
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import Batch, call, device_of, named_outputs
from ptq.execution.paging import is_paged, own_tensors, resident
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.export.compressed_tensors import rules
from ptq.export.compressed_tensors.config import quantization_config
from ptq.export.compressed_tensors.layout import Layout
from ptq.export.compressed_tensors.reading import Export
from ptq.layers import QuantLayer, build_layer, parts_of
from ptq.layers.embedding import table_of
from ptq.layers.records import record_of
from ptq.models import compressed, kv_cache
from ptq.models.attention import attentions
from ptq.recipe.settings import CacheSpec

_FOLDER = "(folder)"
_EPSILONS = 4  # the two models run the same code between the layers, and differ only by rounding


def verify_folder(model: nn.Module, batches: Sequence[Batch], folder: Path) -> Verdict:
    """Check that an existing folder holds this model, as its consumers read it."""
    rules.require_representable(model)
    with _with_its_cache_scales(model, folder):
        rules.require_servable(layout := Layout(model))
        return check_folder(layout, folder, batches)


def _with_its_cache_scales(model: nn.Module, folder: Path) -> AbstractContextManager[Any]:
    """Give the model the cache scales that `--kv-cache` added to the folder, if it has none."""
    export, scales = Export(Layout(model), folder), {}
    if kv_cache.cache_scales(model) or not export.config.get("kv_cache_scheme"):
        return ExitStack()
    for name in attentions(model):
        keys = (f"{export.layout.naming.module(name)}.{side}_scale" for side in "kvq")
        found = [read()[0].to(device_of(model)) for read in map(export.stored.get, keys) if read]
        if len(found) > 1:
            scales[name] = kv_cache.Scales(*found)
    return kv_cache.quantize_caches(model, CacheSpec(), scales)


def check_folder(layout: Layout, folder: Path, batches: Sequence[Batch] = ()) -> Verdict:
    """Read every tensor back, and run each layer as its consumer builds it.

    With `batches`, the model that transformers loads is also run in lockstep with ours.
    """
    findings, export = Findings(), Export(layout, folder)
    _check_tensors(export, findings)
    if not compressed.is_installed():
        reason = "compressed-tensors is not installed"
        findings.skip("consumer", reason, len(export.layers))
        warn(f"{reason}, so the export was read back, but not loaded")
        return findings.verdict()
    try:
        with torch.no_grad(), full_precision():
            _check_by_consumers(export, batches, findings)
    except PtqError as error:
        findings.fail(_FOLDER, "consumer", str(error))
    return findings.verdict()


def _check_tensors(export: Export, findings: Findings) -> None:
    left = dict(export.stored)
    for block in export.layout.tensors():
        for key, expected in block.items():
            found = read() if (read := left.pop(key, None)) else None
            check_equal(findings, key.rpartition(".")[0] or key, found, expected, key)
    for key, value in json.loads(json.dumps(quantization_config(export.layout))).items():
        if export.config.get(key) != value:
            findings.fail("config.json", "read-back", f"its {key} is not that of the checkpoint")
    for key in left.keys() - export.layout.naming.unloaded:
        findings.fail(key, "read-back", "the model has no such tensor")


def _check_by_consumers(export: Export, batches: Sequence[Batch], findings: Findings) -> None:
    layout = export.layout
    loaded: Any = None
    if is_paged(layout.model):
        reason = (
            "the model is streamed, so its layers were loaded one by one, and not by transformers"
        )
        findings.skip("loaded", reason)
        findings.skip("lockstep", reason, len(batches))
        warn(reason)
    else:
        loaded = export.loaded()
        _check_loaded_tensors(export, loaded, findings)
    for name, layer in export.layers.items():
        alone = loaded is None or layout.stack_of(name) in layout.stacked_on_loading
        theirs = [
            export.layer(name, piece) if alone else loaded.get_submodule(piece.loaded_as)
            for piece in layout.pieces(name)
        ]
        with resident(own_tensors([layer])):
            # For a dynamic INT8 scale, compressed-tensors divides by 127.5, where vLLM and ptq
            # divide by 127. So those layers get some slack.
            own_scale = layer.input_scale is None and layer.record.inputs.format == "int8"
            ours, run = _not_via_fp8(layer), partial(_run_pieces, theirs)
            check_consumer(findings, name, ours, run, 0.02 * own_scale)
    for batch in batches if loaded is not None else ():
        _check_lockstep(export, loaded, batch, findings)


def _not_via_fp8(layer: QuantLayer) -> QuantLayer:
    """The layer as transformers decodes it. Only vLLM's kernel rounds code * scale to FP8."""
    if not layer.record.weights.via_fp8:
        return layer
    weights = layer.record.weights.model_copy(update={"via_fp8": False})
    record = layer.record.model_copy(update={"weights": weights})
    return build_layer(record, layer.state_dict(), layer.float_dtype)


def _run_pieces(pieces: list[Any], x: Tensor) -> Tensor:
    return torch.cat([piece(x.to(piece.weight.dtype)) for piece in pieces], dim=-1)


def _check_loaded_tensors(export: Export, loaded: nn.Module, findings: Findings) -> None:
    """Compare what transformers has put in each place, outside the quantized layers."""
    layout, theirs, ignored = export.layout, loaded.state_dict(), []
    ours = layout.model.state_dict()
    for attention, scales in kv_cache.cache_scales(layout.model).items():
        for key in scales.tensors():
            scale = ours.pop(f"{attention}.{kv_cache.CHILD}.{key}")[None]
            if f"{attention}.{key}" in theirs:
                ours[f"{attention}.{key}"] = scale
        if f"{attention}.k_scale" not in theirs:
            ignored.append(attention)
    if ignored:
        reason = f"transformers keeps the KV cache of {listing(ignored, 2)} in float"
        findings.skip("loaded", reason, len(ignored))
        warn(reason)
    for name, tensor in ours.items():
        module = name.rpartition(".")[0]
        if not (module in export.layers or module in layout.stacks or module in layout.embeddings):
            found = theirs.get(name)
            expected = tensor if found is None else tensor.to(found.dtype)
            check_equal(findings, module or name, found, expected, name, "loaded")
    for name, embedding in layout.embeddings.items():
        found = theirs[f"{name}.weight"]
        error = relative_l2(found.float(), table_of(embedding)[0].dequantize())
        findings.add(name, "loaded", error, max(1e-6, 2 * torch.finfo(found.dtype).eps))
    for stack in layout.stacked_on_loading:
        for projection in layout.stacks[stack].names:
            found = theirs[f"{stack}.{projection}"]
            expected = export.expert_weights(stack, projection)
            error = relative_l2(found.float(), expected.float())
            scale = export.layers[f"{stack}.0.{projection}"].weight_scale
            # transformers unpacks experts in their scales' dtype.
            narrowest = scale.dtype if scale.dtype.itemsize == 2 else torch.float32
            step = max(torch.finfo(dtype).eps for dtype in (found.dtype, narrowest))
            findings.add(stack, "loaded", error, 2 * step, projection)


def _check_lockstep(export: Export, loaded: nn.Module, batch: Batch, findings: Findings) -> None:
    """Give the loaded model our layers' outputs, and compare what it makes of them.

    One flipped rounding grows through a model, so plain outputs would prove little. This shows
    that all the code between the layers agrees, as it will not if the config differs.
    """
    model, layout = export.layout.model, export.layout
    names = dict.fromkeys(layout.stack_of(name) or name for name in export.layers)
    calls: dict[str, deque[tuple[Tensor, Tensor]]] = defaultdict(deque)

    def record(name: str, x: Tensor, y: Tensor) -> None:
        if name in export.layers:  # the consumer rotates an input before its layer gets it
            x = parts_of(export.layers[name]).inputs.transform.rotated(x.float()).to(x.dtype)
        calls[name].append((x.clone(), y.clone()))

    def replay(name: str, x: Tensor, y: Tensor) -> Tensor:
        if not calls[name]:
            raise PtqError(f"the loaded model calls {name} more often than the checkpoint does")
        expected, output = calls[name].popleft()
        compare(name, x, expected)
        return output.reshape(y.shape).to(y)

    def compare(name: str, found: Tensor | None, expected: Tensor) -> None:
        is_float = expected.is_floating_point()
        tolerance = max(1e-4, _EPSILONS * torch.finfo(expected.dtype).eps) if is_float else 0
        error = float("inf") if found is None else relative_l2(found, expected)
        findings.add(name, "lockstep", error, tolerance)

    # transformers rounds no queries, and only the caches that it has taken scales for.
    cache, scales = record_of(model).kv_cache, {}
    for name, own in kv_cache.cache_scales(model).items():
        if hasattr(loaded.get_submodule(name), "k_scale"):
            scales[name] = own._replace(q_scale=None)
    with kv_cache.other_scales(model, cache.spec, scales) if cache else ExitStack():
        expected = _run_hooked(model, names, record, batch)
    found = _run_hooked(loaded.to(device_of(model)), names, replay, batch)
    for name, tensor in expected.items():
        compare(name, found.get(name), tensor)


def _run_hooked(
    model: nn.Module, names: Iterable[str], hook: Any, batch: Batch
) -> Mapping[str, Tensor]:
    """Run the model, calling `hook(name, input, output)` after each of the named modules."""

    def after(name: str, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Any:
        return hook(name, [*args, *kwargs.values()][0], y)

    with inference(model), ExitStack() as hooks:
        for name in names:
            register = model.get_submodule(name).register_forward_hook
            hooks.enter_context(register(partial(after, name), with_kwargs=True))
        return named_outputs(call(model, batch))
