"""Running a graph in ONNX Runtime."""

import ctypes
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from ptq.errors import PtqError, cause

_SILENT = 4  # errors are raised, so the runtime need not print them too


class RuntimeFailure(PtqError):
    """ONNX Runtime refused to load or to run the graph."""


class Session:
    """A CPU session with default options, or with optimization off."""

    def __init__(self, graph: Path | bytes, optimize: bool = True, count: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _SILENT
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.operators: Counter[str] = Counter()
        """With `count`, how many of each operator the optimized graph has."""
        with tempfile.TemporaryDirectory(prefix="ptq-") as scratch:
            optimized = Path(scratch, "optimized.onnx")
            options.optimized_model_filepath = str(optimized) if count else ""
            try:
                self._session = onnxruntime.InferenceSession(
                    graph, options, ["CPUExecutionProvider"]
                )
            except Exception as error:
                raise RuntimeFailure(
                    f"ONNX Runtime cannot load the graph: {cause(error)}"
                ) from error
            if count:
                self.operators.update(node.op_type for node in onnx.load(optimized).graph.node)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every output, with FP8 ones as their bytes."""
        options = onnxruntime.RunOptions()
        options.log_severity_level = _SILENT
        names = [output.name for output in self._session.get_outputs()]
        try:
            arrays = {name: t.detach().cpu().contiguous().numpy() for name, t in inputs.items()}
            feed = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in arrays.items()}
            values = self._session.run_with_ort_values(names, feed, options)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in inputs.items())
            message = f"ONNX Runtime cannot run the graph on {shapes}: {cause(error)}"
            raise RuntimeFailure(message) from error
        return {name: _tensor(value) for name, value in zip(names, values, strict=True)}


def _tensor(value: Any) -> Tensor:
    if "float8" not in value.data_type():
        return torch.from_numpy(value.numpy())
    codes = torch.empty(value.shape(), dtype=torch.uint8)  # NumPy has no FP8 type
    ctypes.memmove(codes.data_ptr(), value.data_ptr(), codes.numel())
    return codes
