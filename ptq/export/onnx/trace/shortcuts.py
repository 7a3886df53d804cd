"""Sparing PyTorch's ONNX exporter the work that changes nothing in the graph.

Each shortcut replaces a private function while a model is traced. If a later PyTorch lacks that
function, the export is only slower.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from torch.fx import Node

_PROMOTION = "torch.onnx._internal.fx.passes.type_promotion"


def _promote_without_running(run_node: Any) -> Any:
    """The pass that inserts casts runs each node again to learn its dtype, which the node holds."""
    rule_for = resolve_name(f"{_PROMOTION}:get_type_promotion_rule")
    promote = resolve_name(f"{_PROMOTION}:_TypePromotionInterpreter._maybe_promote_node")

    def visit(interpreter: Any, node: Node) -> Any:
        if node.op != "call_function" or "val" not in node.meta:
            return run_node(interpreter, node)
        if rule := rule_for(node, interpreter.type_promotion_table):
            with interpreter._set_current_node(node):
                promote(interpreter, node, rule)  # runs the node if it changes it
        return node.meta["val"]

    return visit


@cache
def _built_once(from_torchlib: Any) -> Any:
    """The table of translations is the same for each export, and takes a second to build."""
    return staticmethod(cache(from_torchlib))


def _without_contiguity(describe: Any) -> Any:
    """The tracer works out each tensor's memory format, for which ONNX has no use."""
    return partial(describe, include_contiguity=False)


_SHORTCUTS: dict[str, Callable[[Any], Any]] = {
    f"{_PROMOTION}:_TypePromotionInterpreter.run_node": _promote_without_running,
    "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib": _built_once,
    "torch.fx.experimental.proxy_tensor._extract_tensor_metadata": _without_contiguity,
}


@contextmanager
def shortcuts() -> Iterator[None]:
    with ExitStack() as undo:
        for path, replace in _SHORTCUTS.items():
            home, _, name = path.rpartition(".")
            with suppress(ImportError, AttributeError, KeyError):
                owner = resolve_name(home)
                original = vars(owner)[name]
                setattr(owner, name, replace(getattr(owner, name)))
                undo.callback(setattr, owner, name, original)
        yield
