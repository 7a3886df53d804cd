"""Fitting a decoder's past to the loaders of an Optimum folder, which make the first, empty one.

transformers.js 4.3 goes by the graph's shapes, and knows the batch axis by its name. Optimum
guesses the heads and their width from the config, and is wrong for many models.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ptq.export.onnx.interface import UNLESS_EMPTY, Interface
from ptq.models.past import PAST

# Optimum gives any other type as many heads of keys as of queries. From modeling_decoder.py of
# optimum-onnx 0.1, without the types for which it has further rules.
_KNOWN_TO_SHARE_KEYS = {"arcee", "cohere", "glm", "granite", "helium", "llama", "mistral"}
_KNOWN_TO_SHARE_KEYS |= {"qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"}


def fit_past_to_loaders(model: Any, graph: ir.Graph, interface: Interface) -> Interface:
    """Returns the interface that the graph then has."""
    interface = interface.renamed("batch", "batch_size")
    for value in (*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs)):
        if value.shape:
            value.shape = ir.Shape(
                ["batch_size" if size == "batch" else size for size in value.shape]
            )
    pasts = (shape for name, shape in interface.shapes.items() if name.startswith(f"{PAST}."))
    if {(shape[1], shape[3]) for shape in pasts} != {_optimums_guess(model.config)}:
        _admit_any_empty_past(graph)
    return interface


def _optimums_guess(config: Any) -> tuple[int, int]:
    heads = getattr(config, "num_attention_heads", 1)
    keys = config.num_key_value_heads if config.model_type in _KNOWN_TO_SHARE_KEYS else heads
    return keys, getattr(config, "hidden_size", 0) // heads


def _admit_any_empty_past(graph: ir.Graph) -> None:
    """Let a decoder's past have any number and size of heads, as long as it holds no tokens.

    A Reshape gives the empty tensor its real shape, and leaves a past with tokens as it is.
    """
    for x in graph.inputs:
        if str(x.name).startswith(f"{PAST}.") and x.shape:
            batch, heads, tokens, size = x.shape
            readers, copied = list(x.uses()), 0  # to Reshape, 0 means the input's own size
            sizes = ir.tensor(np.array([copied, heads, copied, size], dtype=np.int64))
            shape = ir.node("Constant", [], {"value": sizes}, name=f"{x.name}/shape")
            reshape = ir.node("Reshape", [x, *shape.outputs], name=f"{x.name}/reshape")
            for node in (shape, reshape):
                node.outputs[0].name = f"{node.name}/value"
            reshape.outputs[0].type, reshape.outputs[0].shape = x.type, x.shape
            x.shape = ir.Shape([batch, f"{heads}{UNLESS_EMPTY}", tokens, f"{size}{UNLESS_EMPTY}"])
            for node, index in readers:
                node.replace_input_with(index, reshape.outputs[0])
            graph.insert_before(graph.node(0), [shape, reshape])
