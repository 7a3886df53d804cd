"""Loading the float model that `--model` names: a hub id, a folder, a file or a function."""

import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, explained, nearest, warn
from ptq.execution.placement import is_spread, placed
from ptq.layers.records import Provenance
from ptq.models import adapters, diffusion, hub, hugging_face, streaming
from ptq.models.decoded import quantization_of
from ptq.models.graphs.finding import graph_name
from ptq.models.prequantized import refuse_quantized
from ptq.models.stored_files import find_file, has_torch_weights
from ptq.progress import launched_rank, log

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class ModelOptions:
    """The options of every command that loads a model."""

    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    low_memory: bool | None = False
    """Whether to keep large weights on disk. None means only if they would not fit in memory."""

    @property
    def names_function(self) -> bool:
        """Whether `model` is `file.py:function` or `module:function`."""
        spec = self.model or ""
        return bool(re.fullmatch(r".+:[^\W\d]\w*", spec)) and not os.path.exists(spec)

    def torch_device(self) -> torch.device:
        name = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if name == "cuda" and "LOCAL_RANK" in os.environ:
            name += f":{os.environ['LOCAL_RANK']}"
        with explained(f"cannot use the device {name!r}"):
            torch.zeros(1, device=name).item()
        return torch.device(name)

    def torch_dtype(self) -> torch.dtype | None:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise PtqError(f"--dtype is one of {', '.join(DTYPES)}, not {self.dtype!r}")
        return None if self.dtype is None else DTYPES[self.dtype]


def load_float_model(options: ModelOptions) -> nn.Module:
    spec, device, dtype = options.model or "", options.torch_device(), options.torch_dtype()
    if options.names_function and options.low_memory:
        raise PtqError("--low-memory reads a model's safetensors files, and a function has none")
    if options.names_function:
        with placed(model := _call_function(spec)):
            return on_device(model if dtype is None else model.to(dtype), options).eval()
    path = Path(os.path.expanduser(spec))
    if hub.is_graph_file(spec):
        if not path.is_file():
            raise PtqError(f"the ONNX file {spec} does not exist")
        return _load_graph(str(path), None, options)
    if path.is_file():
        raise PtqError(
            f"{spec} is a file. --model is a hub id, a folder, an .onnx file, or a function "
            "that builds the model, such as model.py:build"
        )
    if not path.is_dir() and not hub.is_id(spec):
        raise PtqError(f"the model folder {spec!r} does not exist")
    # CPUs are slow in half precision, and widening is exact.
    wanted = dtype or (torch.float32 if device.type == "cpu" else None)
    source = str(path) if path.is_dir() else spec
    if find_file(source, "ptq.json"):
        raise PtqError(f"{spec} is a ptq checkpoint, already quantized. --model is a float model.")
    if adapters.has_adapter(source):
        return _load_adapted(source, options, wanted).to(device)
    if path.is_dir() and not has_torch_weights(source) and (name := graph_name(source)):
        return _load_graph(source, name, options)
    if path.is_dir() and not any((path / f).is_file() for f in ("config.json", "model_index.json")):
        raise PtqError(f"the folder {spec} has no config.json, so it is not a transformers model")
    if options.low_memory or (options.low_memory is None and _is_too_large(source, device, wanted)):
        log.info("Streaming the weights from disk")
        return streaming.load_paged(source, wanted, device, options.trust_remote_code)
    if quantization_of(source):
        return streaming.load_paged(
            source, wanted, device, options.trust_remote_code, streams=False
        )
    try:
        model = hugging_face.load_pretrained(source, wanted or "auto", options.trust_remote_code)
    except PtqError:
        if (index := diffusion.pipeline_index(source)) is not None:
            return diffusion.load_denoiser(source, index, dtype).to(device)
        if name := _only_graph(source):
            return _load_graph(source, name, options)
        raise
    return model.to(device)


def options_for_source(origin: Provenance, options: ModelOptions) -> ModelOptions | None:
    """How to load the float model that a quantized one came from, or the one in `options.model`.

    None if it is not known. A checkpoint may come from anyone, so a source that it records is never
    run as a function.
    """
    source = options.model or origin.source
    own = replace(options, model=source, dtype=origin.dtype if origin.dtype in DTYPES else None)
    return None if source is None or (options.model is None and own.names_function) else own


def on_device(model: nn.Module, options: ModelOptions) -> nn.Module:
    """Move the model to its device. Without --device, one that `device_map` has spread stays so."""
    if options.device or not ("hf_device_map" in vars(model) and is_spread(model)):
        return model.to(options.torch_device())
    if launched_rank() is not None:
        raise PtqError("each rank has one device, so run a model with a device_map in one process")
    return model


def _only_graph(source: str) -> str | None:
    """The ONNX file of a hub id that has no other weights."""
    try:
        refuse_quantized(source)  # before its weights are downloaded
        has_others = has_torch_weights(source)
    except PtqError:  # the ordinary load has reported the problem
        return None
    return None if has_others else graph_name(source)


def _load_graph(source: str, name: str | None, options: ModelOptions) -> nn.Module:
    from ptq.models.graphs.loading import load_graph  # ONNX is slow to import

    if options.low_memory or options.dtype not in (None, "float32"):
        raise PtqError(
            "an ONNX source is held in memory, in float32: leave out --low-memory and --dtype"
        )
    return load_graph(source, name).to(options.torch_device())


def _load_adapted(source: str, options: ModelOptions, dtype: torch.dtype | None) -> nn.Module:
    """Load an adapter merged into its base, which takes the whole model in memory."""
    advice = "To stream it, merge it with peft's merge_and_unload, and save that model first."
    if options.low_memory:
        raise PtqError(f"--low-memory cannot merge the adapter in {source}. {advice}")
    device = options.torch_device()
    if options.low_memory is None and _is_too_large(adapters.base_of(source), device, dtype):
        warn(f"the adapter in {source} is merged in memory, where its base may not fit. {advice}")
    return adapters.load_merged(source, dtype or "auto", options.trust_remote_code)


def _is_too_large(source: str, device: torch.device, dtype: torch.dtype | None) -> bool:
    try:
        if quantization_of(source):
            dtype = dtype or torch.float32
        else:
            refuse_quantized(source)  # before its weights are downloaded
        files = streaming.weight_files(source)
    except PtqError:  # the ordinary load, which comes next, reports the problem
        return False
    return not streaming.fits(streaming.bytes_when_loaded(files, dtype), device)


def _call_function(spec: str) -> nn.Module:
    place, _, name = spec.rpartition(":")
    with explained(f"cannot import {place}"):
        module = _import(place)
    if not callable(getattr(module, name, None)):
        near = nearest(name, [key for key, value in vars(module).items() if callable(value)], 1)
        raise PtqError(
            f"{place} has no function {name!r}" + (f". Nearest: {near[0]}" if near else "")
        )
    with explained(f"{spec} failed"):
        model = getattr(module, name)()
    if not isinstance(model, nn.Module):
        raise PtqError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _import(place: str) -> Any:
    is_file = place.endswith(".py")
    path = Path(os.path.expanduser(place)).resolve()
    if is_file and not path.is_file():
        raise PtqError(f"the model file {place} does not exist")
    # As `python file.py` and `python -m` do, so that the code finds its neighbours.
    sys.path.insert(0, str(path.parent) if is_file else os.getcwd())
    if not is_file:
        return importlib.import_module(place)
    spec: Any = importlib.util.spec_from_file_location(f"_ptq_model_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
