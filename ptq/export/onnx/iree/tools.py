"""Compiling an ONNX file with IREE, for MI300 or this machine's CPU, and running the CPU build."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptq.errors import cause
from ptq.execution.onnx_session import RuntimeFailure

GPU = "gfx942"
FOR_GPU = ("--iree-hal-target-device=hip", f"--iree-rocm-target={GPU}")
FOR_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)


def is_installed() -> bool:
    return bool(find_spec("iree") and find_spec("iree.compiler") and find_spec("iree.runtime"))


def imported(onnx: Path, folder: Path) -> Path:
    """Convert an ONNX file to MLIR text in `folder`, with `iree-import-onnx`. Returns its path."""
    mlir = folder / f"{onnx.stem}.mlir"
    tool = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
    _run("import", [*tool, str(onnx.resolve()), "-o", str(mlir)])
    return mlir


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


class CpuSession:
    """Compiles and runs an imported graph on this CPU. The folder of `mlir` must outlive it."""

    def __init__(self, mlir: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        import iree.runtime

        self.inputs, self.outputs = inputs, outputs
        binary = compiled(mlir, FOR_CPU)
        module: Any = iree.runtime.load_vm_flatbuffer_file(str(binary), driver="local-task")
        names = module.vm_module.function_names
        self._function = module[next(n for n in names if "$" not in n and not n.startswith("__"))]

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        arrays = [inputs[name].detach().cpu().contiguous().numpy() for name in self.inputs]
        try:
            results = self._function(*arrays)
        except Exception as error:
            raise RuntimeFailure(f"IREE cannot run the graph: {cause(error)}") from error
        results = results if isinstance(results, tuple | list) else [results]
        copies = (torch.from_numpy(np.array(result.to_host())) for result in results)
        return dict(zip(self.outputs, copies, strict=True))
