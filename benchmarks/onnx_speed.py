"""INT8 in ONNX Runtime against the float export, with onnxruntime.quantization beside it.

python benchmarks/onnx_speed.py DATA [--model NAME ...]
"""

import argparse
import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import protocol
import torch
from accuracy import CLASSIFIERS, batches_of
from onnxruntime import quantization

import ptq
from ptq.execution.batches import as_batch
from ptq.execution.resizing import resized
from ptq.export.onnx.axes import examples_to_trace
from ptq.export.onnx.tracing import trace
from ptq.models.loading import ModelOptions, load_float_model

TOKENS, RUNS = 128, 5
CHANGES = {"ptq": [], "ptq, 7-bit weights": ["weights.margin=1"]}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Any) -> None:
        self.feeds = ({name: t.numpy() for name, t in b.kwargs.items()} for b in batches)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def timer(path: Path, feed: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda: protocol.cpu_seconds(lambda: [session.run(None, feed) for _ in range(RUNS)])


def measure(name: str, data: Path, folder: Path) -> None:
    reference = load_float_model(ModelOptions(name, "cpu"))
    if name == protocol.MODEL:
        fitted, scored = ([*map(as_batch, protocol.windows(data, s))] for s in ("valid", "test"))
    else:
        fitted = batches_of(reference, data / CLASSIFIERS[name][0], 128, labelled=False)
        scored = batches_of(reference, data / CLASSIFIERS[name][1], 10**4, labelled=False)
    paths = {kind: folder / f"{kind}.onnx" for kind in ("float", *CHANGES, "onnxruntime")}
    with torch.no_grad():
        example = examples_to_trace(reference, fitted[0], {}, set(), static=False)[0]
        ir.save(trace(reference, {}, example).model, paths["float"])
    for kind, changes in CHANGES.items():
        recipe = ptq.Recipe.load("int8-onnxruntime", changes)
        ptq.export_onnx(
            ptq.quantize(copy.deepcopy(reference), fitted, recipe), fitted[0], paths[kind]
        )

    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(paths["float"], prepared, skip_symbolic_shape=True)
    # Its defaults but for scales by channel, and for text, matmuls alone: masks hold infinities.
    kinds = None if "pixel_values" in fitted[0].kwargs else ["MatMul", "Gemm"]
    quantization.quantize_static(
        prepared, paths["onnxruntime"], Reader(fitted), per_channel=True, op_types_to_quantize=kinds
    )

    one = {
        key: t[:1] if t.dim() > 2 else resized(t[:1], 1, TOKENS)
        for key, t in fitted[0].kwargs.items()
    }
    feed = {key: t.numpy() for key, t in one.items()}
    for kind, ratio in protocol.ratios(timer, paths.pop("float"), paths, feed).items():
        kl = ptq.evaluate(paths[kind], reference, scored).kl
        protocol.row(name.partition("/")[2], kind, f"{1 / ratio:.2f}", f"{kl:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=[protocol.MODEL, *list(CLASSIFIERS)[:2]])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(protocol.machine(), f"onnxruntime {onnxruntime.__version__}\n", sep=", ")
    protocol.row("Model", "Quantized by", "Speed-up over float", "KL")
    for name in arguments.model:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.data, Path(folder))


if __name__ == "__main__":
    main()
