"""Writing IREE's binary for MI300, with the graph that it was compiled from beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx

from ptq.errors import PtqError
from ptq.export.onnx.iree import tools as iree_tools
from ptq.files import sha256
from ptq.outputs import ONNX, VMFB, Output, graph_of
from ptq.targets import IREE, OnnxTarget


def require_compiler(binary: Output, target: OnnxTarget) -> None:
    if target is not IREE:
        raise PtqError(
            f"{binary.path} would not be a .vmfb file, which is IREE's: this export is for "
            f"{target.title}. Pass --target iree, or name a .onnx file."
        )
    if not iree_tools.is_installed():
        raise PtqError(f"{binary.path} needs IREE's compiler. It comes with the extra .[iree]")


@contextmanager
def written(output: Output) -> Iterator[tuple[Path, Path | None]]:
    """`Output.written` for a graph, and for its binary if the output is one."""
    if output.kind != VMFB:
        with output.written() as graph:
            yield graph, None
        return
    beside = replace(output, path=graph_of(output.path), kind=ONNX)
    # The binary lands first, while the old graph still vouches for the one that it replaces.
    with beside.written() as graph, output.written() as binary:
        yield graph, binary
        record = onnx.ModelProto()
        record.metadata_props.add(key="ptq.binary", value=sha256(binary))
        with graph.open("ab") as file:  # concatenated protobuf messages merge
            file.write(record.SerializeToString())
