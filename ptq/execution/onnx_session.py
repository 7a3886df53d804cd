"""Running a graph in ONNX Runtime."""

import ctypes
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

from ptq.errors import PtqError, cause
from ptq.execution.onnx_bfloat16 import widened
from ptq.execution.onnx_noise import NOISE, with_fixed_noise

CPU = "CPUExecutionProvider"
HALVED = "ptq.halved"
"""In the metadata of a float32 model's graph: the dtype of half precision around its layers."""
_SILENT = 4  # errors are raised, so the runtime need not print them too
_NARROW_TYPES = {
    "tensor(float16)": torch.float16,
    "tensor(float8e4m3fn)": torch.float8_e4m3fn,
    "tensor(float8e4m3fnuz)": torch.float8_e4m3fnuz,
    "tensor(float8e5m2)": torch.float8_e5m2,
    "tensor(float8e5m2fnuz)": torch.float8_e5m2fnuz,
}


class RuntimeFailure(PtqError):
    """ONNX Runtime or IREE refused to load or to run the graph."""


def provider_named(name: str | None) -> str:
    """An installed execution provider, by its full name or by one like `cuda`."""
    available = onnxruntime.get_available_providers()
    for provider in available:
        spellings = provider.lower(), provider.lower().removesuffix("executionprovider")
        if (name or CPU).lower() in spellings:
            return provider
    raise PtqError(f"this ONNX Runtime has no provider {name!r}. It has: {', '.join(available)}")


@dataclass(frozen=True)
class Runtime:
    """An ONNX file, and how ONNX Runtime should run it."""

    file: Path
    provider: str = CPU
    integer_kernels: bool = True
    """Whether ONNX Runtime may fuse QDQ nodes into integer kernels.

    It is off for signed INT8 on a CPU, where those kernels saturate. Such a graph is meant for
    another runtime.
    """
    half: torch.dtype | None = None
    """The file's `HALVED`. A graph in bfloat16 is `widened` as it is loaded."""
    has_noise: bool = False
    """Whether the graph has random nodes. They then give the same numbers in every run."""


class Session:
    """An ONNX Runtime session with the default graph optimizations, or with none."""

    def __init__(
        self,
        runtime: Runtime,
        edited: bytes | None = None,
        optimize: bool = True,
        count: bool = False,
    ) -> None:
        """`edited` is a changed copy of the file's graph, to run in its place.

        Such a copy is for checking, so there MatMulNBits keeps its inputs in float32. By default it
        rounds them to int8.
        """
        self.operators: Counter[str] = Counter()
        """With `count`, how many of each operator the optimized graph has."""
        options = _options(runtime, optimize)
        if edited:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if runtime.half == torch.bfloat16:
            edited = widened(edited or runtime.file.read_bytes())
        if runtime.has_noise:
            edited = with_fixed_noise(edited or runtime.file.read_bytes())
        if edited:  # from a path, the runtime finds the weights itself, also in the hub's cache
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(runtime.file.resolve().parent))
        # Turn off TF32, which drops 13 of float32's 24 significant bits.
        exact = {"use_tf32": "0"} if runtime.provider == "CUDAExecutionProvider" else {}
        providers: dict[str, Any] = {runtime.provider: exact} | {CPU: {}}
        with tempfile.TemporaryDirectory(prefix="ptq-") as scratch:
            optimized = Path(scratch, "optimized.onnx")
            options.optimized_model_filepath = str(optimized) if count else ""
            try:
                self._session = onnxruntime.InferenceSession(
                    edited or runtime.file, options, list(providers.items()), enable_fallback=False
                )
            except Exception as error:
                message = f"ONNX Runtime cannot load the graph: {cause(error)}"
                raise RuntimeFailure(message) from error
            if count:
                nodes = onnx.load(optimized, load_external_data=False).graph.node
                self.operators.update(_counted(nodes))
        self.inputs = {value.name: value.shape for value in self._session.get_inputs()}
        self._types = {v.name: _NARROW_TYPES.get(v.type) for v in self._session.get_inputs()}
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        if runtime.provider != CPU:
            parts = self._session.get_provider_graph_assignment_info()
            if runtime.provider not in {part.ep_name for part in parts}:
                raise RuntimeFailure(f"{runtime.provider} left the whole graph to the CPU")

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the graph, and return every output by name. Inputs get its float16 or FP8."""
        options = onnxruntime.RunOptions()
        options.log_severity_level = _SILENT
        names = [output.name for output in self._session.get_outputs()]
        try:
            feed = {name: _value(t, self._types.get(name)) for name, t in inputs.items()}
            values = self._session.run_with_ort_values(names, feed, options)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in list(inputs.items())[:6])
            message = f"ONNX Runtime cannot run the graph on {shapes}: {cause(error)}"
            raise RuntimeFailure(message) from error
        return {name: _tensor(value) for name, value in zip(names, values, strict=True)}


def _counted(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    """Their types, without Gathers from shapes: one is added wherever a Transpose has moved."""
    shapes: set[str] = set()
    for node in nodes:
        if node.op_type == "Shape" or (node.op_type == "Gather" and node.input[0] in shapes):
            shapes.add(node.output[0])
        if node.op_type != "Gather" or node.output[0] not in shapes:
            yield node.op_type.removeprefix("Nhwc")


def session_of_export(file: Path) -> Session:
    """A CPU session that computes an export as its own target would."""
    marks = {}
    with suppress(Exception):  # ONNX Runtime says what is wrong with the file
        graph = onnx.load(file, format="protobuf", load_external_data=False)
        marks = {mark.key: mark.value for mark in graph.metadata_props}
    # A file for another target has signed codes, which can saturate ONNX Runtime's integer kernels.
    is_own = marks.get("ptq.target", "onnxruntime") == "onnxruntime"
    half = getattr(torch, marks.get(HALVED, ""), None)
    return Session(Runtime(file, CPU, is_own, half, NOISE in marks))


def as_array(tensor: Tensor) -> np.ndarray:
    """For bfloat16 and FP8, the array has a dtype of ml_dtypes."""
    return TorchTensor(tensor.detach().cpu().contiguous()).numpy()


def _options(runtime: Runtime, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Only the first of these changes what is computed.
    entries = {
        "disable_quant_qdq": int(not runtime.integer_kernels),
        "intra_op.allow_spinning": 0,  # PyTorch needs the cores between runs
        "optimized_model_external_initializers_file_name": "optimized.data",
        "record_ep_graph_assignment_info": int(runtime.provider != CPU),
    }
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    return options


def _value(tensor: Tensor, dtype: torch.dtype | None) -> Any:
    tensor = tensor.to(dtype or (torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype))
    if dtype is None or dtype.itemsize > 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(as_array(tensor))
    array = as_array(tensor)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint8), kind)


def _tensor(value: Any) -> Tensor:
    if "float8" not in value.data_type():
        return torch.from_numpy(value.numpy())
    codes = torch.empty(
        value.shape(), dtype=_NARROW_TYPES[value.data_type()]
    )  # NumPy has no FP8 type
    ctypes.memmove(codes.data_ptr(), value.data_ptr(), codes.numel())
    return codes
