"""`ptq inspect`: list a checkpoint's layers, or what a recipe would do to a model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError
from ptq.numerics.ggml_types import GGML_TYPES


def text(result: Result) -> str:
    rows = [["Layer", "Operator", "Shape", "Weights", "Bits", "Inputs", "Kernel", "Alpha"]]
    rows[0].append("Folded into")
    for layer in result["layers"]:
        rows.append(
            [
                layer["name"],
                layer["op"],
                "x".join(map(str, layer["shape"])),
                _in_words(layer["weights"]),
                f"{layer['bits_per_weight']:.2f}",
                _in_words(layer["inputs"]),
                layer["kernel"],
                "none" if layer["alpha"] is None else str(layer["alpha"]),
                layer["folded_into"] or "",
            ]
        )
    for each in result["embeddings"]:
        shape, tied_to = "x".join(map(str, each["shape"])), each["tied_to"]
        weights = f"tied to {tied_to}" if tied_to else _in_words(each["weights"])
        bits = "" if tied_to else f"{each['bits_per_weight']:.2f}"
        rows.append([each["name"], "embedding", shape, weights, bits, "ids", "", "", ""])
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    verb = "Quantized" if "checkpoint" in result else "Would quantize"
    source = [["Float model", result["source"]]] if result["source"] else []
    summary = source + tables.coverage(result, verb, most=10**6) + tables.kernels(result)
    return f"{tables.table(rows)}\n\n{tables.table(summary)}"


def _in_words(spec: Result) -> str:
    size, height = spec["group_size"], spec.get("group_rows", 1)
    block = f"tile of {height}x{size}" if height > 1 else f"group of {size}"
    words = [f"{spec['format']} per {block if size else spec['granularity']}", spec.get("scaling")]
    words = ["float"] if spec["format"] == "none" else words
    words = [spec["format"]] if spec["format"] in GGML_TYPES else words
    return ", ".join(filter(None, [*words, spec.get("rotation") and "rotated"]))


@o.command(text, o.OPTIONAL_MODEL)
def main(
    shared: o.Shared,
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A checkpoint folder")] = None,
    target: o.TargetName = None,
    bits: o.Bits = None,
    recipe: o.RecipeName = None,
    changes: o.Changes = None,
) -> Result:
    """List a checkpoint's layers, or what a recipe would do to a model."""
    chooses = recipe or changes or target or bits
    if (folder is None) == (shared.values["model"] is None) or (folder and chooses):
        raise PtqError("inspect takes either a checkpoint folder, or --model with a recipe")
    if folder is not None:
        return _of_checkpoint(folder, shared)
    from ptq.targets.choosing import chosen_recipe, target_named

    return _of_plan(shared, chosen_recipe(recipe, target_named(target), bits, changes or ()))


def _of_checkpoint(folder: Path, shared: o.Shared) -> Result:
    from ptq.checkpoint.manifest import check_files, read_manifest
    from ptq.checkpoint.reading import tensor_names
    from ptq.commands.results import attention_fields, coverage, folding

    manifest = read_manifest(folder)
    check_files(folder, manifest)
    tensors = tensor_names(folder, manifest)
    asymmetric = [name for name in manifest.layers if f"{name}.weight_zero_point" in tensors]
    return {
        "checkpoint": str(folder),
        "format_version": manifest.format_version,
        "source": manifest.provenance.source,
        "recipe": manifest.recipe,
        "target": manifest.target,
        **_layers(manifest.layers, shared, asymmetric),
        "embeddings": _embeddings(manifest.embeddings),
        **coverage([*manifest.layers.values(), *manifest.embeddings.values()], manifest.skipped),
        "attention": attention_fields(manifest.attention),
        "folding": folding(manifest.layers.values(), manifest.folded_norms),
        "float_bytes": manifest.provenance.float_bytes,
        "quantized_bytes": sum(file.bytes for file in manifest.tensor_files.values()),
    }


def _of_plan(shared: o.Shared, recipe: Any) -> Result:
    """What the recipe would do to the model."""
    from ptq.calibrate.selection import select_layers
    from ptq.commands.results import coverage
    from ptq.layers import swap_layers
    from ptq.layers.records import LayerRecord
    from ptq.layers.rewrites import rewritten
    from ptq.models.loading import load_float_model
    from ptq.targets import target_of

    model = load_float_model(shared.model)
    server = target_of(recipe)
    swap_layers(model, rewritten(model, server.accepts if server else None, recipe.exclude))
    layers, found, skipped = select_layers(model, recipe)
    embeddings = {name: record for table in found for name, record in table.records().items()}
    records = {
        c.name: LayerRecord(
            geometry=c.geometry, weights=c.settings.weights, inputs=c.settings.inputs
        )
        for c in layers
    }
    listed = _layers(records, shared, asymmetric=())
    for row, layer in zip(listed["layers"], layers, strict=True):
        row["alpha"] = None if (alpha := layer.settings.smoothing.alpha) == "none" else alpha
    return {
        "source": shared.model.model,
        "recipe": recipe.model_dump(mode="json"),
        **listed,
        "embeddings": _embeddings(embeddings),
        **coverage([*records.values(), *embeddings.values()], skipped),
    }


def _embeddings(records: Mapping[str, Any]) -> list[Result]:
    return [
        {
            "name": name,
            "shape": list(record.geometry.shape),
            "weights": record.weights.model_dump(),
            "bits_per_weight": record.bits_per_weight(),
            "tied_to": record.tied_to,
        }
        for name, record in records.items()
    ]


def _layers(records: Mapping[str, Any], shared: o.Shared, asymmetric: Sequence[str]) -> Result:
    from ptq.commands.results import kernel_summary
    from ptq.kernels import choose

    device = shared.model.torch_device()
    choices = {n: choose(device, r.requirements(n in asymmetric)) for n, r in records.items()}
    rows = [
        {
            "name": name,
            "op": record.geometry.op,
            "shape": list(record.geometry.shape),
            "weights": record.weights.model_dump(),
            "bits_per_weight": record.bits_per_weight(),
            "inputs": record.inputs.model_dump(),
            "alpha": record.statistics and record.statistics.alpha,
            "folded_into": record.statistics and record.statistics.folded_into,
            "kernel": choices[name].kernel,
            "kernel_reason": choices[name].reason,
        }
        for name, record in records.items()
    ]
    return {"layers": rows, "kernels": kernel_summary(choices.values())}
