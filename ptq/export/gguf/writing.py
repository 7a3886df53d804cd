"""Writing a GGUF file. The `gguf` package is an extra, so it is imported only when it is needed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError, needing
from ptq.execution.batches import Batch
from ptq.execution.precision import without_autocast
from ptq.export import features, state
from ptq.files import PathLike
from ptq.layers import quant_embeddings, quant_layers
from ptq.layers.records import record_of
from ptq.models.gguf_metadata import require_usual_config
from ptq.models.gguf_vocabulary import published_tokenizer
from ptq.models.hugging_face import is_transformers_model
from ptq.models.loading import ModelOptions, load_float_model, options_for_source
from ptq.models.provenance import fingerprint, source_files
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.outputs import GGUF, Output
from ptq.targets import LLAMA_CPP


def export_gguf(
    model: nn.Module,
    path: PathLike,
    template: PathLike | None = None,
    overwrite: bool = False,
    *,
    processor: Any = None,
    reference: nn.Module | None = None,
) -> Verdict:
    """Write a file for llama.cpp or Ollama, and check it, with llama.cpp if that is on the PATH.

    `template` is the float model as llama.cpp's converter writes it, for an architecture or a
    tokenizer that ptq has no table for. `reference` is that float model in PyTorch, and `processor`
    its tokenizer. By default both are loaded from where the model came from.
    """

    def float_model() -> nn.Module:
        if reference is not None:
            return reference
        origin, options = record_of(model).provenance, ModelOptions(device="cpu", low_memory=None)
        if (own := options_for_source(origin, options)) is None:
            raise PtqError("a template is checked against the float model. Pass it as `reference`.")
        return load_float_model(own)

    file = None if template is None else Path(template).expanduser()
    return export_verified(model, Output.at(path, GGUF, overwrite), file, float_model, processor)


@without_autocast()
def export_verified(
    model: nn.Module,
    output: Output,
    template: Path | None,
    float_model: Callable[[], nn.Module],
    processor: Any = None,
) -> Verdict:
    _require_representable(model)
    from ptq.export.gguf import checking, contents, files

    output = output.checked([*source_files(model), *filter(None, [template])])
    tokenizer = published_tokenizer(model, processor)
    if template is None:
        planned = contents.from_tables(model, tokenizer)
    elif not template.is_file():
        raise PtqError(f"the template {template} is not a file")
    else:
        reference, expected = float_model(), record_of(model).provenance.fingerprint
        if expected not in (None, fingerprint(reference.parameters())):
            raise PtqError("the float model's weights are not those that were quantized")
        planned = contents.from_template(model, template, reference)
        del reference
    with output.written() as new:
        files.write(new, planned.keys, planned.entries)
        verdict = checking.check_file(model, tokenizer, new, planned.placement)
        return state.require_ok(verdict, output.path)


def verify_file(model: nn.Module, batches: Sequence[Batch], path: Path) -> Verdict:
    """Check that an existing file holds this model. llama.cpp takes text, and not the batches."""
    _require_representable(model)
    from ptq.export.gguf.checking import check_file

    return check_file(model, published_tokenizer(model), path)


def load_file(model: nn.Module, path: Path) -> nn.Module:
    """Give the checkpoint `model` the file's weights, as the `gguf` package decodes them."""
    _require_representable(model)
    from ptq.export.gguf.reading import with_weights_of

    return with_weights_of(model, path)


def _require_representable(model: nn.Module) -> None:
    layers = quant_layers(model)
    if not is_transformers_model(model):
        raise PtqError("llama.cpp takes only a model of transformers")
    require_usual_config(model)
    tables = {name: each.record.weights.format for name, each in quant_embeddings(model).items()}
    problems = {
        "a quantized convolution": [n for n, layer in layers.items() if layer.geometry.spatial],
        "a table in another format than ggml's": [n for n in tables if tables[n] not in GGML_TYPES],
        "a quantized layer that it runs in float": [n for n in layers if LLAMA_CPP.why_float(n)],
    }
    features.require(model, LLAMA_CPP, problems)
    with needing("gguf", "a GGUF file"):
        import gguf  # noqa: F401
