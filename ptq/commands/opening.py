"""Opening what a command names: a float model with its data, or a checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from ptq.checkpoint import load
from ptq.checkpoint.manifest import read_manifest
from ptq.checkpoint.reading import read_checkpoint
from ptq.commands.options import Shared
from ptq.data import streams
from ptq.data.samples import Samples, check_data, read_samples
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, float_dtype_of
from ptq.execution.heap import reuse_freed_memory
from ptq.execution.patching import inference
from ptq.execution.resizing import accepts, batch_size, with_samples
from ptq.execution.signature import make_inputs
from ptq.layers.records import record_of
from ptq.models import adapters, hugging_face, processors
from ptq.models.diffusion import is_denoiser
from ptq.models.loading import ModelOptions, load_float_model, on_device, options_for_source
from ptq.models.pooling import pooling_files
from ptq.models.provenance import fingerprint, model_files, provenance_of, require_values
from ptq.models.streaming import fits
from ptq.outputs import CHECKPOINT, Output, files_outside_outputs, record_in
from ptq.progress import log
from ptq.recipe.reading import recipe_files

_COPIES_IN_CHECKS = 12  # roughly, with the decoded weights and the exposed values


def processor_loader(
    model: nn.Module, source: str | None, options: ModelOptions
) -> Callable[[], Any]:
    """Return a function that loads the model's tokenizer, processor or pipeline on first use.

    Loading waits until then because a file of tensors needs none of them.
    """

    @cache
    def processor() -> Any:
        if is_denoiser(model):  # a checkpoint does not hold the rest of its pipeline
            origin = None if options.names_function else options.model
            pipeline = (
                origin or record_of(model).provenance.source or vars(model).get("name_or_path")
            )
            return processors.load_processor(str(pipeline), model, False)
        if not source or not hugging_face.has_companions(model):
            raise processors.needs_tensors()
        return processors.load_processor(source, model, options.trust_remote_code)

    return processor


def sample_reader(
    model: nn.Module, options: ModelOptions, data: DataOptions, checkpoint: Path | None = None
) -> Callable[..., Samples]:
    """Return a function that reads so many samples, with the model's or checkpoint's processor."""
    source = getattr(model, "name_or_path", None) if checkpoint is None else str(checkpoint)
    return partial(read_samples, model, processor_loader(model, source, options), data)


def input_files(
    options: ModelOptions, data: DataOptions | None, checkpoint: Path | None = None
) -> Iterator[Path]:
    """The files that a command must not overwrite.

    They are those of its model, its data, its checkpoint, and that checkpoint's float model.
    """
    yield from model_files(options.model or "")
    if data is not None:
        folder = Path(data.data.partition(":")[0]).expanduser()  # where a saved data set would be
        files = streams.expand(data.data)
        yield from (
            files_outside_outputs(folder) if files is None else filter(streams.kind_of, files)
        )
        yield from (folder / name for name in streams.METADATA)
    if checkpoint is not None:
        manifest = read_manifest(checkpoint)
        yield from (checkpoint / name for name in manifest.own_files)
        yield from model_files(manifest.provenance.source or "")


def new_checkpoint(
    path: Path, overwrite: bool, options: ModelOptions, data: DataOptions | None, recipe: str
) -> Output:
    """The checkpoint that `calibrate` or `tune` is to write. Raises if it may not be written."""
    inputs = (*input_files(options, data), *recipe_files(recipe))
    return Output(path, CHECKPOINT, overwrite).checked(inputs)


def refuse_another_models(default: Output, model: nn.Module) -> None:
    """Keep another model's checkpoint: runA/final and runB/final have the same default --out."""
    if default.overwrite or not record_in(default.path):
        return
    old, new = read_manifest(default.path).provenance, provenance_of(model)
    same_files = old.published and (old.source, old.published) == (new.source, new.published)
    in_another_dtype = same_files and old.dtype != new.dtype
    if not in_another_dtype and old.fingerprint != fingerprint(model.parameters()):
        raise PtqError(
            f"will not replace {default.path}, the default --out: it is the checkpoint of a "
            "model with other weights. Name a place with --out, or pass --overwrite."
        )


def open_float_model(options: ModelOptions, data: DataOptions | None) -> nn.Module:
    """Load a float model to quantize. The data's path is checked first, since loading is slow."""
    if data is not None:
        check_data(data.data)
    adapters.refuse_adapters_below(options.model or "")
    log.info(f"Loading {options.model}")
    model = load_float_model(options)
    pooling_files(model)  # if they are damaged, fail now and not when the checkpoint is written
    return model


def open_checkpoint(folder: Path, options: ModelOptions) -> nn.Module:
    """Load a checkpoint, streaming its weights if `options.low_memory` calls for that."""
    log.info(f"Loading {folder}")
    device, dtype = options.torch_device(), options.torch_dtype()
    if options.low_memory or (options.low_memory is None and not fits(_bytes_of(folder), device)):
        if options.model or dtype:
            raise PtqError("a streamed checkpoint takes neither --model nor --dtype")
        return read_checkpoint(folder, None, options.trust_remote_code, paged_to=device)
    skeleton = load_float_model(replace(options, low_memory=False)) if options.model else None
    model = on_device(load(folder, skeleton, trust_remote_code=options.trust_remote_code), options)
    return model if dtype is None else model.to(dtype)


def prepare_to_check_graphs(folder: Path) -> None:
    """Set this process's memory up for the many copies that the checks make of the weights."""
    reuse_freed_memory(2**30 + _COPIES_IN_CHECKS * _bytes_of(folder))


def _bytes_of(folder: Path) -> int:
    return sum(file.bytes for file in read_manifest(folder).tensor_files.values())


def open_source(folder: Path, options: ModelOptions) -> nn.Module:
    """The float model that the checkpoint was made from, or the one that --model names."""
    if (own := options_for_source(read_manifest(folder).provenance, options)) is None:
        raise PtqError(f"the float model of {folder} is not known here. Pass it with --model.")
    log.info(f"Loading {own.model}")
    require_values(model := load_float_model(own))
    return model


def open_reference(folder: Path, options: ModelOptions) -> nn.Module:
    """`open_source`, checked against the checkpoint's record, and in the dtype of --dtype."""
    origin, model = read_manifest(folder).provenance, open_source(folder, options)
    source = options.model or origin.source
    if origin.fingerprint not in (None, fingerprint(model.parameters())):
        problem = f"the weights of {source} are not those that {folder} was made from"
        if options.model is None:
            raise PtqError(f"{problem}. Pass the float model to compare with as --model.")
        warn(problem)
    dtype = options.torch_dtype()
    return model if dtype is None else model.to(dtype)


def open_pair(folder: Path, options: ModelOptions, reference: nn.Module) -> nn.Module:
    """Load the checkpoint in the dtype of its float `reference`, to compare the two.

    Here --model names the reference. It also builds the quantized model only if the checkpoint
    cannot rebuild its own architecture.
    """
    rebuilds = read_manifest(folder).architecture is not None
    model = open_checkpoint(folder, replace(options, model=None) if rebuilds else options)
    dtype = float_dtype_of(reference)
    # A needless cast would flatten the modules that a half-precision model keeps in float32.
    return model if float_dtype_of(model) == dtype else model.to(dtype)


def streaming_if(possible: bool, options: ModelOptions) -> ModelOptions:
    """Settle `low_memory` for work that can, or cannot, run on streamed weights.

    If streaming is `possible`, it happens on --low-memory or when the weights would not fit. If
    not, --low-memory is an error.
    """
    if options.low_memory and not possible:
        raise PtqError(
            "--low-memory works only for the per-layer check, compressed-tensors and GGUF"
        )
    return replace(options, low_memory=options.low_memory or (None if possible else False))


def widened_if(has_graph: bool, folder: Path, options: ModelOptions) -> ModelOptions:
    """ONNX Runtime cannot run bfloat16, so a command on a graph widens it, which is exact."""
    layers = read_manifest(folder).layers.values() if has_graph and not options.dtype else ()
    if not any(layer.dtype == "bfloat16" for layer in layers):
        return options
    log.info("ONNX Runtime cannot run bfloat16, so the checkpoint is opened in float32")
    return replace(options, dtype="float32")


def check_samples(model: nn.Module, folder: Path, shared: Shared) -> Samples | None:
    """The samples of --data, if it was given."""
    data, processor = shared.optional_data, processor_loader(model, str(folder), shared.model)
    return None if data is None else read_samples(model, processor, data, data.samples)


def check_batches(
    model: nn.Module, folder: Path, shared: Shared, samples: Samples | None = None
) -> list[Batch]:
    """The batches to run the equivalence checks on: from --data, or else one seeded batch."""
    if samples := samples or check_samples(model, folder, shared):
        batches = list(samples.batches(model))
        # A prompt gives a batch for each denoising step. Keep at most 4 for each sample asked for.
        return batches[:: -(-len(batches) // (4 * shared.data.samples))]
    return [seeded_batch(model, folder, shared.values["seed"])]


def seeded_batch(model: nn.Module, folder: Path, seed: int) -> Batch:
    """Random inputs like those of calibration, with at most two samples if the model allows."""
    signature = record_of(model).signature
    if signature is None:
        raise PtqError(f"{folder} does not record the model's inputs. Pass --data.")
    batch = make_inputs(signature, seed, float_dtype_of(model))
    if processors.input_kind(model) == "multimodal":
        with inference(model):
            if not accepts(model, batch):  # random ids do not mark the places of the media
                raise PtqError("pictures or sound with their text cannot be made up. Pass --data.")
    if batch_size(batch) <= 2:
        return batch
    with inference(model):
        return pair if accepts(model, pair := with_samples(batch, 2)) else batch
