"""Accuracy and calibration time of the built-in recipes, with ModelOpt beside them.

python benchmarks/accuracy.py DATA [--modelopt PYTHON] [--only language|classifiers|tune]
"""

import argparse
import copy
import random
from functools import partial
from pathlib import Path
from typing import Any

import peers
import protocol

import ptq
from ptq.commands.opening import processor_loader
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from ptq.models.loading import ModelOptions, load_float_model

RECIPES = ["fp8-mi300", "fp8-mi300-best", "int8", "int8-best"]
MODELOPT = ["ModelOpt fp8", "ModelOpt int8", "ModelOpt int8 0.8"]
IMAGES = "imagenet/calibration", "imagenet/evaluation"
CLASSIFIERS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "sst2/calibration.tsv",
        "sst2/dev.tsv",
    ),
    "microsoft/resnet-50": IMAGES,
    "google/vit-base-patch16-224": IMAGES,
}


def language(arguments: Any) -> None:
    protocol.row("Recipe", *protocol.SCORES, "Calibration in float passes")
    for name in [*arguments.recipe, *(MODELOPT if arguments.modelopt else ())]:
        if name in MODELOPT:
            found = peers.run(arguments.modelopt, "accuracy", name, arguments.data)
        else:
            found = protocol.accuracy(
                partial(ptq.quantize, recipe=protocol.as_written(name)),
                arguments.data,
                arguments.model,
                arguments.test_windows,
            )
        protocol.row(name, *map(format, found, (*protocol.SCORES.values(), ".1f")))


def classifiers(arguments: Any) -> None:
    protocol.row("Model", "Recipe", "KL", "Correct", "Float correct")
    for name, (calibration, evaluation) in CLASSIFIERS.items():
        reference = load_float_model(ModelOptions(name, "cpu"))
        fitted = batches_of(reference, arguments.data / calibration, 128, labelled=False)
        scored = batches_of(reference, arguments.data / evaluation, 10**4, labelled=True)
        for recipe in arguments.recipe:
            model = ptq.quantize(copy.deepcopy(reference), fitted, protocol.as_written(recipe))
            found: Any = ptq.evaluate(model, reference, scored)
            right = (round(a * found.samples) for a in (found.accuracy, found.float_accuracy))
            protocol.row(name.partition("/")[2], recipe, f"{found.kl:.4f}", *right)


def batches_of(model: Any, path: Path, count: int, labelled: bool) -> Any:
    processor = processor_loader(model, model.name_or_path, ModelOptions())
    options = DataOptions(str(path), shuffle=False, labelled=labelled)
    return read_samples(model, processor, options, count).batches(model)


def tune(arguments: Any) -> None:
    """From int8 to KL 0.02, holding out 24 windows from across the text, as `ptq tune` does."""
    rest = protocol.windows(arguments.data, "valid", 10**6)[protocol.WINDOWS : -1]
    held_out = random.Random(0).sample(rest, 24)
    results = []

    def tuned(model: Any, batches: Any) -> Any:
        results.append(ptq.tune(model, batches, "int8", max_kl=0.02, held_out=held_out))
        return model

    kl, *_, passes = protocol.accuracy(tuned, arguments.data)
    (found,) = results
    protocol.row("Held-out KL", "Test KL", "To dynamic", "To float", "Float passes")
    dynamic = f"{len(found.dynamic_layers)} layers, {found.dynamic_share:.1%}"
    floats = f"{len(found.float_layers)} layers, {found.float_share:.1%}"
    protocol.row(f"{found.measured:.4f}", f"{kl:.4f}", dynamic, floats, f"{passes:.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (language, classifiers, tune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--modelopt", type=Path, help="the Python that has nvidia-modelopt")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--recipe", nargs="+", default=RECIPES)
    parser.add_argument("--model", default=protocol.MODEL, help="for our recipes, in `language`")
    parser.add_argument("--test-windows", type=int, default=protocol.WINDOWS)
    arguments = parser.parse_args()
    print(protocol.machine())
    for name, part in parts.items():
        if arguments.only in (None, name):
            print()
            part(arguments)


if __name__ == "__main__":
    main()
