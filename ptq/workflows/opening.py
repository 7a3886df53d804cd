"""Opening what a command names: a float model with its data, or a checkpoint."""

import copy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from ptq.checkpoint import load
from ptq.errors import PtqError
from ptq.layers.records import record_of
from ptq.progress import log
from ptq.running.batches import Batch, float_dtype_of
from ptq.running.patching import inference
from ptq.running.resizing import accepts, with_samples
from ptq.running.signature import make_inputs
from ptq.sources import hugging_face
from ptq.sources.data import read_samples
from ptq.sources.models import ModelOptions, load_float_model
from ptq.sources.sampling import DataOptions


def processor_loader(
    model: nn.Module, source: str | None, options: ModelOptions
) -> Callable[[], Any]:
    """Loads the tokenizer or processor when it is first needed; a file of tensors needs none."""

    @cache
    def processor() -> Any:
        if not source or not hugging_face.is_transformers_model(model):
            raise PtqError(
                "this model has no tokenizer or image processor, so --data has to be a file of "
                "tensors (.safetensors, .npz, .npy or .pt) that holds its inputs"
            )
        return hugging_face.load_processor(source, model, options.trust_remote_code)

    return processor


def twin_of(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors, and stays float when the model is quantized."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def open_checkpoint(folder: Path, options: ModelOptions) -> nn.Module:
    log.info(f"Loading {folder}")
    device, dtype = options.torch_device(), options.torch_dtype()
    skeleton = load_float_model(options) if options.model else None
    model = load(folder, skeleton, trust_remote_code=options.trust_remote_code).to(device)
    return model if dtype is None else model.to(dtype)


def check_batches(
    model: nn.Module, folder: Path, options: ModelOptions, data: DataOptions | None, seed: int
) -> list[Batch]:
    """Batches to verify on: the user's, or else seeded ones like those of calibration."""
    if data is not None:
        processor = processor_loader(model, str(folder), options)
        return read_samples(model, processor, data, data.samples).batches(model)
    signature = record_of(model).signature
    if signature is None:
        raise PtqError(f"{folder} does not record the model's inputs. Pass --data.")
    batch = make_inputs(signature, seed, float_dtype_of(model))
    with inference(model):
        return [pair if accepts(model, pair := with_samples(batch, 2)) else batch]
