"""Pretrained models through IREE: their kernels for MI300, and their KL on its CPU backend.

python benchmarks/mi300.py DATA [--only NAME]
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import accuracy
import protocol
import torch

import ptq
from ptq.execution.batches import as_batch
from ptq.execution.fixed_shapes import run_fitted
from ptq.export.onnx.iree import tools as iree_tools
from ptq.models.loading import ModelOptions, load_float_model

SHAPES = {
    "distilbert/distilgpt2": {"input_ids": (1, protocol.LENGTH)},
    protocol.MODEL: {"input_ids": (1, protocol.LENGTH)},
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": {"input_ids": (8, 64)},
    "microsoft/resnet-50": {"pixel_values": (1, 3, 224, 224)},
}


def calibration_and_test(name: str, model: Any, data: Path) -> list[list[Any]]:
    if name not in accuracy.CLASSIFIERS:
        return [protocol.windows(data, split, model=name) for split in ("valid", "test")]
    parts = zip(accuracy.CLASSIFIERS[name], (128, 10**4), strict=True)
    return [accuracy.batches_of(model, data / part, count, False) for part, count in parts]


def kl(reference: Any, logits_of: Any, batches: list[Any]) -> float:
    terms = []
    for inputs in (as_batch(batch).kwargs for batch in batches):
        p, q = (z.log_softmax(-1) for z in (reference(**inputs).logits, logits_of(inputs)))
        terms.append((p.exp() * (p - q)).sum(-1).flatten())
    return torch.cat(terms).mean().item()


def measure(name: str, data: Path, folder: Path) -> None:
    reference = load_float_model(ModelOptions(name, "cpu"))
    fitted, scored = calibration_and_test(name, reference, data)
    model = ptq.quantize(copy.deepcopy(reference), fitted, protocol.as_written("fp8-mi300"))
    path = folder / "m.onnx"
    start = time.perf_counter()
    found: Any = ptq.export_onnx(
        model, fitted[0], path, "iree", shapes=SHAPES[name], half=False
    ).iree
    seconds = time.perf_counter() - start

    shapes = dict.fromkeys(as_batch(fitted[0]).kwargs, *SHAPES[name].values())
    session = iree_tools.cpu_session(iree_tools.imported(path, folder), list(shapes), ["logits"])
    own = kl(reference, lambda inputs: model(**inputs).logits, scored)
    theirs = kl(reference, lambda inputs: run_fitted(session.run, shapes, inputs)["logits"], scored)
    protocol.row(
        name.partition("/")[2],
        f"{found.fp8_kernels} of {found.kernels}",
        f"{found.layers - len(found.missed)} of {found.layers}",
        *(f"{own:.4f}", f"{theirs:.4f}", f"{seconds:.0f}", found.missed or ""),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", help="a part of a model's name")
    arguments = parser.parse_args()
    print(protocol.machine())
    protocol.row("Model", "FP8 kernels", "Layers on them", "KL", "KL in IREE", "Export s", "Missed")
    for name in (name for name in SHAPES if arguments.only in name):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            measure(name, arguments.data, Path(folder))


if __name__ == "__main__":
    main()
