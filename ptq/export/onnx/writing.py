"""`export_onnx`: trace, expand the layers, write, verify, and only then put the file in place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.batches import (
    Batch,
    as_batch,
    float_dtype_of,
    is_graph,
    named_inputs,
    require_module,
)
from ptq.execution.labels import inputs_only
from ptq.execution.patching import inference
from ptq.execution.placement import on_cpu, on_one_device
from ptq.execution.precision import without_autocast
from ptq.execution.resizing import Axis, resized
from ptq.execution.signature import dtype_name
from ptq.export import features
from ptq.export.onnx.checks.stages import failing_small_sizes, verify_file, verify_graph
from ptq.export.onnx.dry_run import without_products
from ptq.export.onnx.graph import is_blocked, mark
from ptq.export.onnx.half import HALVES, half_twin, objection
from ptq.export.onnx.interface import Interface, Shape, Sizes
from ptq.export.onnx.iree.binary import require_compiler, written
from ptq.export.onnx.nodes.cache import store_past_as_codes
from ptq.export.onnx.nodes.expansion import expand_placeholders
from ptq.export.onnx.nodes.guards import enforce
from ptq.export.onnx.nodes.loaders import fit_past_to_loaders
from ptq.export.onnx.own_graph import own_graph
from ptq.export.onnx.trace.axes import Example, checked_shapes, examples_to_trace, varied_axes
from ptq.export.onnx.trace.experts import experts_traceable
from ptq.export.onnx.trace.fusing import rewrite_for_fusion
from ptq.export.onnx.trace.tracing import Traced, trace
from ptq.export.state import require_ok
from ptq.files import PathLike, data_file
from ptq.layers import parts_of, quant_embeddings, quant_layers
from ptq.layers.attention import quant_attentions
from ptq.models import past
from ptq.models.kv_cache import cache_quantizers
from ptq.models.provenance import source_files
from ptq.outputs import SEAL, VMFB, Output, onnx_kind
from ptq.progress import log
from ptq.targets import IREE, ONNXRUNTIME, Feature, OnnxTarget, onnx_target
from ptq.version import __version__

_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


@dataclass(frozen=True)
class OnnxOptions:
    target: OnnxTarget
    with_past: bool = False
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    for_optimum: bool = False
    """Whether the graph is one of an Optimum folder's, whose exporter checks the layers itself."""
    last_token: bool = False
    half: bool | torch.dtype = False
    """Whether to try half precision around the layers of a float32 model, or the dtype to use."""
    binary: Path | None = None
    """Where to keep what IREE compiles for the GPU."""

    def __post_init__(self) -> None:
        if self.last_token and not self.with_past:
            raise PtqError("--last-token goes with --with-past")
        length = [*self.shapes.get("input_ids", ()), 1, 1][1]
        if self.last_token and isinstance(length, int) and length > 1:
            raise PtqError(
                f"with input_ids fixed at {length} tokens, the last one may be padding. Leave out "
                "--last-token, or let that axis be dynamic."
            )


def export_onnx(
    model: nn.Module,
    batch: Any,
    path: PathLike,
    target: str = "onnxruntime",
    *,
    with_past: bool = False,
    last_token: bool = False,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    half: bool | torch.dtype = True,
    overwrite: bool = False,
) -> Verdict:
    """Write an ONNX graph for a target runtime, and return its verdict.

    `batch` is one example of the model's inputs. Batch and sequence axes are dynamic, as is any
    that varied in calibration. `shapes` overrides that by input: a number fixes an axis, a
    word names a dynamic one, and the same word ties two.

    For `iree`, a `path` that ends in `.vmfb` gets the binary for MI300, with the graph beside it.
    For that target, what lies around the layers is in float16 or else bfloat16 where that is safe.
    `half` may name one of the two, or be false for neither.

    `with_past` gives a decoder past keys and values, and `last_token` scores only the last token.
    Weights past 2 GB go into a second file, `path` with `.data` added.

    If an equivalence check fails, this raises `VerificationError` and
    leaves `path` as it was. A file there that ptq did not write needs `overwrite`.
    """
    shapes = checked_shapes(shapes or {})
    options = OnnxOptions(onnx_target(target), with_past, shapes, last_token=last_token, half=half)
    require_module(model)
    batches = list(inputs_only(model, [as_batch(batch)]))
    return export_verified(model, batches, Output.at(path, onnx_kind(path), overwrite), options)


@without_autocast()
def export_verified(
    model: nn.Module, batches: list[Batch], output: Output, options: OnnxOptions
) -> Verdict:
    """Trace on the first batch, and verify on all of them."""
    require_representable(model, options.target)
    if output.kind == VMFB:
        require_compiler(output, options.target)
    with on_one_device(model), written(output.checked(source_files(model))) as (new, binary):
        options = replace(options, binary=binary)
        found = _write_in_half(model, batches, new, options)
        verdict, interface = found or write_graph(model, batches, new, replace(options, half=False))
        require_ok(verdict, output.path)
        if is_graph(model):
            _warn_of_dynamic_axes(interface, options.target)
        else:
            warn_of_limits(interface, options, varied_axes(model, batches))
    return verdict


def _write_in_half(
    model: nn.Module, batches: list[Batch], path: Path, options: OnnxOptions
) -> tuple[Verdict, Interface] | None:
    """`write_graph` of the model's `half_twin`. None if that is not wanted, safe or provable."""
    is_possible = options.target is IREE and float_dtype_of(model) == torch.float32
    is_possible = is_possible and not is_graph(model)
    if isinstance(options.half, torch.dtype):
        if not is_possible or options.half not in HALVES:
            raise PtqError(
                "half may name float16 or bfloat16, for a float32 PyTorch model and iree"
            )
        if reason := objection(model, twin := half_twin(model, options.half), batches):
            warn(f"the graph is in {dtype_name(options.half)} as asked, though {reason}")
        return write_graph(twin, batches, path, options)
    if not (options.half and is_possible):
        return None
    reasons = []
    try:
        for dtype in HALVES:
            with explained("the model cannot be copied"):
                twin = half_twin(model, dtype)
            if reason := objection(model, twin, batches):
                reasons.append(reason)
                continue
            why = f", since {reasons[0]}" if reasons else ""
            log.info(f"Computing in {dtype_name(dtype)} around the quantized layers{why}")
            verdict, interface = write_graph(twin, batches, path, options)
            if verdict:
                return verdict, interface
            reasons.append(f"in {dtype_name(dtype)}, {verdict}")
            break
    except PtqError as error:
        reasons.append(str(error))
    data_file(path).unlink(missing_ok=True)
    why = "; ".join(dict.fromkeys(reasons))
    log.info(f"The graph stays in float32 around the quantized layers: {why}")
    return None


def write_graph(
    model: nn.Module, batches: list[Batch], path: Path, options: OnnxOptions
) -> tuple[Verdict, Interface]:
    """Write the graph straight to `path` and verify it. The caller discards it if that fails."""
    if is_graph(model):
        return _write_own_graph(model, batches, path, options)
    for traced, wanted in _traces(model, batches, options):
        verdict, interface = _written_and_verified(model, batches, traced, path, options)
        if interface.admits(wanted):
            break
    return verdict, interface


def _write_own_graph(
    model: nn.Module, batches: list[Batch], path: Path, options: OnnxOptions
) -> tuple[Verdict, Interface]:
    """The file admits what its source admits, so it gets no guard."""
    if options.with_past:
        raise PtqError("an ONNX source keeps its own inputs, so --with-past cannot add any")
    with inference(model):
        graph = own_graph(model, batches[0], options.shapes)
    if fused := is_fused(model, options.target):
        rewrite_for_fusion(graph, is_traced=False)
    expand_placeholders(graph, model, options.target, fused)
    mark(graph, options.target, (), None, False)
    graph.producer_name, graph.producer_version = "ptq", __version__
    graph.doc_string = "\n".join(filter(None, (SEAL, graph.doc_string)))
    interface = Interface(Interface.of(graph).shapes, (), {})
    _write(graph, interface, path, data_file(path).name)
    shapes = {name: tuple(tensor.shape) for name, tensor in named_inputs(model, batches[0]).items()}
    verdict = verify_file(model, batches, path, binary=options.binary)
    return verdict, replace(interface, example=interface.sizes_of(shapes))


def is_fused(model: nn.Module, target: OnnxTarget) -> bool:
    """Whether the graph is written for ONNX Runtime's fusions."""
    return target is ONNXRUNTIME and features.recipe_of(model).server == target.name


def _written_and_verified(
    model: nn.Module, batches: list[Batch], traced: Traced, path: Path, options: OnnxOptions
) -> tuple[Verdict, Interface]:
    """The tracer cannot see a branch on a size of 1. Where one shows, the file refuses it."""
    interface = traced.interface
    check = verify_graph if options.for_optimum else partial(verify_file, binary=options.binary)
    # From a hub, Optimum downloads a graph's weights only under its own name for them.
    weights = f"{path.name}_data" if options.for_optimum else data_file(path).name
    _write(traced.model, interface, path, weights)
    if verdict := check(model, batches, path):
        return verdict, interface
    if not (wrong := interface.example and failing_small_sizes(model, batches[0], path)):
        return verdict, interface
    where = listing([" and ".join(f"{k} {n}" for k, n in sizes.items()) for sizes in wrong])
    log.info(f"The model takes another path at {where}, which this graph has to refuse")
    interface = interface.without(wrong)
    _write(traced.model, interface, path, weights)
    return check(model, batches, path), interface


def _write(model: ir.Model, interface: Interface, path: Path, weights: str) -> None:
    enforce(model.graph, interface)
    interface.store_in(model)
    passes.NameFixPass()(model)
    tensors = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MOST_BYTES
    ir.save(model, path, format="protobuf", external_data=weights if large else None)


def require_representable(model: nn.Module, target: OnnxTarget) -> None:
    layers = quant_layers(model)
    exportable = (torch.float32, torch.float16)
    if odd := [name for name, layer in layers.items() if layer.float_dtype not in exportable]:
        raise PtqError(
            f"ONNX Runtime cannot run {layers[odd[0]].float_dtype} ({listing(odd, 3)}). Export in "
            "float32, which keeps every code and scale: --dtype float32, or model.float()"
        )
    formats = {name: layer.record.weights.format for name, layer in layers.items()}
    formats |= {name: own.scheme.format.name for name, own in quant_attentions(model).items()}
    mixed = not target.mixes_in_a_graph and len(set(formats.values())) > 1
    problems = {
        "INT8 and FP8 in one graph": [n for n, f in formats.items() if mixed and f == "int8"]
    }
    takes_groups = Feature.WEIGHT_GROUPS in target.accepts
    problems["groups or int4 weights, with a quantized input"] = [
        name
        for name, layer in layers.items()
        if takes_groups and is_blocked(layer) and parts_of(layer).inputs.rounds
    ]
    features.require(model, target, problems)
    if not (layers or quant_embeddings(model)):
        raise PtqError("only the KV cache is quantized, and a graph needs a quantized layer too")


def _traces(
    model: nn.Module, batches: list[Batch], options: OnnxOptions
) -> Iterator[tuple[Traced, Sizes]]:
    """Graphs in order of preference, each with the example's own sizes, which it should admit."""
    layers, target = quant_layers(model), options.target
    fused = is_fused(model, target)
    as_a_step = partial(past.with_past, model, options.with_past, options.last_token)
    with inference(model), as_a_step():
        batch = _example_step(model, batches[0]) if options.with_past else batches[0]
        own = {name: tuple(tensor.shape) for name, tensor in named_inputs(model, batch).items()}
        varied = set() if options.with_past else varied_axes(model, batches)
        with without_products(model):
            examples = examples_to_trace(model, batch, options.shapes, varied)
    for example in examples:
        log.info("Tracing the model")
        # On the CPU: the tracer puts placeholders there, and a GPU has operators that ONNX lacks.
        with on_cpu(model), inference(model), as_a_step():
            with experts_traceable(model, target):
                traced = trace(model, layers, example, fused)
            wanted = traced.interface.sizes_of(own)
            if example is not examples[-1] and not _takes(traced.interface, example, own):
                continue
            present = expand_placeholders(traced.model, model, target, fused)
        _check_words_kept(traced.interface, options.shapes)
        if options.for_optimum and options.with_past:
            traced = traced._replace(
                interface=fit_past_to_loaders(model, traced.model.graph, traced.interface)
            )
            wanted = traced.interface.sizes_of(own)
        if options.with_past and cache_quantizers(model):
            store_past_as_codes(traced.model.graph, target)
        half = float_dtype_of(model) if options.half else None
        unused = [call for call in traced.calls if call not in present]
        mark(traced.model, target, unused, half, options.last_token)
        traced.model.producer_name, traced.model.producer_version = "ptq", __version__
        traced.model.doc_string = None if options.for_optimum else SEAL
        yield traced, wanted


def _takes(interface: Interface, example: Example, own: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the graph admits the user's own example, along the axes meant to be dynamic."""
    return interface.admits(interface.sizes_of(own)) and all(
        isinstance(meant, int) or isinstance(found, str) or found == size
        for name, shape in own.items()
        for meant, found, size in zip(
            example.shapes[name], interface.shapes[name], shape, strict=True
        )
    )


def _example_step(model: nn.Module, batch: Batch) -> Batch:
    """Batch, past and new tokens all differ in size, so that no two are taken for one axis."""
    ids, start = resized(resized(past.tokens_of(model, batch)[0], 0, 2), 1, 8), 5
    mask = torch.ones_like(ids)
    return past.step(ids, mask, start, ids.shape[1], past.present_of(model, ids, mask))


def _check_words_kept(interface: Interface, asked: Mapping[str, Shape]) -> None:
    for name, shape in asked.items():
        for word, found in zip(shape, interface.shapes[name], strict=True):
            if isinstance(word, str) and isinstance(found, int):
                raise PtqError(
                    f"the model's code fixes the axis {word!r} of {name} at {found}, so it cannot "
                    "be dynamic. Give that number in its place."
                )


def _warn_of_dynamic_axes(interface: Interface, target: OnnxTarget) -> None:
    if target.prefers_static_shapes and interface.example:
        name, own = next(iter(interface.shapes.items()))
        sizes = (interface.example.get(str(axis), axis) for axis in own)
        warn(
            f"{target.name} needs static shapes, and this graph has the dynamic axes "
            f"{listing(list(interface.example))}. Fix them, as in "
            f"--shape {name}={','.join(map(str, sizes))}"
        )


def warn_of_limits(interface: Interface, options: OnnxOptions, varied: set[Axis]) -> None:
    _warn_of_dynamic_axes(interface, options.target)
    shapes = interface.shapes
    if options.shapes:
        return
    if "batch" not in interface.free_axes:
        warn("the model's code fixes the batch size, so the graph takes only the example's")
    for name, axis in sorted(varied):
        if axis and axis < len(shapes.get(name, ())) and isinstance(shapes[name][axis], int):
            warn(
                f"axis {axis} of {name} varied in calibration, but the model's code fixes it, so "
                f"the graph takes only {shapes[name][axis]}"
            )
