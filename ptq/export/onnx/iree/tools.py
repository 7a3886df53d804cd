"""Compiling an ONNX file with IREE, for MI300 or this machine's CPU, and running the result."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import load
from torch import Tensor

from ptq.errors import cause
from ptq.execution.onnx_session import RuntimeFailure, as_array
from ptq.export.onnx.graph import GUARD_TAG

GPU, GPU_DRIVER = "gfx942", "hip"
FOR_GPU = ("--iree-hal-target-device=hip", f"--iree-rocm-target={GPU}")
FOR_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)

Types = Mapping[str, torch.dtype]
"""A graph's inputs, in order."""


def is_installed() -> bool:
    return bool(find_spec("iree") and find_spec("iree.compiler") and find_spec("iree.runtime"))


def imported(onnx: Path, folder: Path) -> Path:
    """Convert an ONNX file to MLIR text in `folder`, with `iree-import-onnx`. Returns its path."""
    mlir = folder / f"{onnx.stem}.mlir"
    tool = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
    _run("import", [*tool, str(onnx.resolve()), "-o", str(mlir)])
    _assert_the_guard(onnx, mlir)
    return mlir


def _assert_the_guard(onnx: Path, mlir: Path) -> None:
    """IREE does not check the Reshape by which a graph refuses other sizes, so add an assertion.

    The guard's nodes come first in a graph, and its one Where reads whether the sizes are admitted.
    """
    nodes = load(onnx, format="protobuf", load_external_data=False).graph.node
    guard = [node for node in nodes if any(p.key == GUARD_TAG for p in node.metadata_props)]
    if not guard:
        return
    message = re.sub(r'[^ -~]|["\\]', "?", guard[-1].name)
    plain = mlir.rename(mlir.with_suffix(".plain"))
    with plain.open(encoding="utf-8") as source, mlir.open("w", encoding="utf-8") as result:
        for line in source:
            if where := re.search(r'"onnx\.Where"\((%\w+),.*?: \((\S+,i1>),', line):
                result.write(
                    f"    %admitted = torch.aten.Bool.Tensor {where[1]} : {where[2]} -> !torch.bool"
                    f'\n    torch.runtime.assert %admitted, "{message}"\n{line}'
                )
                break
            result.write(line)
        else:
            raise RuntimeFailure("IREE cannot import the graph: the check of its sizes is lost")
        shutil.copyfileobj(source, result)
    plain.unlink()


def compiled(mlir: Path, flags: Sequence[str]) -> Path:
    """Compile an MLIR file with `iree-compile`. Returns the path of the binary, beside it."""
    from iree.compiler.tools.binaries import find_tool

    binary = mlir.with_suffix(".vmfb")
    _run("compile", [find_tool("iree-compile"), mlir.name, *flags, "-o", binary.name], mlir.parent)
    return binary


def _run(verb: str, command: list[str], folder: Path | None = None) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = re.findall(r"(?:error|Error): (.*)", done.stderr) or [done.stderr[-300:]]
        raise RuntimeFailure(f"IREE cannot {verb} the graph: {errors[0][:300]}")


def has_amd_gpu() -> bool:
    import iree.runtime

    try:
        return bool(iree.runtime.get_driver(GPU_DRIVER).query_available_devices())
    except (RuntimeError, ValueError):  # ROCm is not installed
        return False


class Session:
    """Runs a binary on the first device of one of IREE's drivers."""

    def __init__(self, binary: Path, driver: str, inputs: Types, outputs: Sequence[str]) -> None:
        import iree.runtime

        self.inputs, self.outputs = inputs, outputs
        try:
            module: Any = iree.runtime.load_vm_flatbuffer_file(str(binary), driver=driver)
        except Exception as error:
            raise RuntimeFailure(f"IREE cannot load {binary}: {cause(error)}") from error
        names = module.vm_module.function_names
        self._function = module[next(n for n in names if "$" not in n and not n.startswith("__"))]

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        arrays = [as_array(inputs[name].to(dtype)) for name, dtype in self.inputs.items()]
        try:
            results = self._function(*arrays)
        except Exception as error:
            raise RuntimeFailure(f"IREE cannot run the graph: {cause(error)}") from error
        results = results if isinstance(results, tuple | list) else [results]
        copies = (_tensor(np.array(result.to_host())) for result in results)
        return dict(zip(self.outputs, copies, strict=True))


def _tensor(array: np.ndarray) -> Tensor:
    """torch converts neither bfloat16 nor FP8 from NumPy, so those go as integers."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def cpu_session(mlir: Path, inputs: Types, outputs: Sequence[str]) -> Session:
    """Compile an imported graph for this CPU, and open the result."""
    return Session(compiled(mlir, FOR_CPU), "local-task", inputs, outputs)
