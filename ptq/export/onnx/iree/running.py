"""Opening an export in IREE: its binary on an AMD GPU, or else its graph, compiled for the CPU."""

import tempfile
from pathlib import Path

from ptq.export.onnx.graph import Graph
from ptq.export.onnx.iree import tools as iree_tools
from ptq.progress import log


def session_in_iree(graph: Graph, binary: Path | None) -> iree_tools.Session:
    """`binary` was compiled from `graph`."""
    names = graph.input_types, graph.outputs
    if binary is not None and iree_tools.has_amd_gpu():
        log.info(f"Running {binary} on the GPU")
        return iree_tools.Session(binary, iree_tools.GPU_DRIVER, *names)
    log.info(f"{'IREE finds no AMD GPU. ' * bool(binary)}Compiling {graph.path} for this CPU")
    with tempfile.TemporaryDirectory(prefix="ptq-") as scratch:
        return iree_tools.cpu_session(iree_tools.imported(graph.path, Path(scratch)), *names)
