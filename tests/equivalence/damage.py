"""Seeded damage to a graph, and an oracle for it that shares nothing with `verify`."""

import random

import numpy as np
import onnx
import onnxruntime
import torch
import transformers as hf
from onnx import helper, numpy_helper

from tests import models

VOCABULARY = 700
NEAR_MISSES = {
    "And": "Or",
    "Greater": "GreaterOrEqual",
    "GreaterOrEqual": "Greater",
    "Less": "LessOrEqual",
    "LessOrEqual": "Less",
    "Max": "Min",
    "Add": "Sub",
    "Cos": "Sin",
}


def mistral():
    keys = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 512}
    config = hf.MistralConfig(**models._SMALL | keys, num_key_value_heads=2, sliding_window=40)
    return hf.MistralForCausalLM(config).eval()


def bert():
    keys = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 160}
    return hf.BertModel(hf.BertConfig(**models._SMALL | keys)).eval()


def texts():
    """Every id, many lengths and batch sizes, and masks of every kind."""
    rng = np.random.default_rng(1)
    every_id = rng.permutation(VOCABULARY).reshape(-1, 35)
    sizes = [(1, 1), (4, 1), (1, 2), (2, 9), (7, 33), (1, 41), (2, 77), (1, 160), (20, 5)]
    for ids in (every_id, *(rng.integers(VOCABULARY, size=size) for size in sizes)):
        positions, length = np.arange(ids.shape[1]), ids.shape[1]
        cuts = rng.integers(length, size=(len(ids), 1))
        holes = (rng.random(ids.shape) > 0.3) | (positions == 0)
        for mask in (np.ones_like(ids), positions <= cuts, positions >= cuts, holes):
            yield {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def images():
    rng = np.random.default_rng(1)
    for samples in (1, 2, 9):
        for gain in (0.1, 1, 3, 30, 1000):
            yield {"input": (gain * rng.standard_normal((samples, 3, 8, 8))).astype(np.float32)}


SUBJECTS = {
    "mistral": (mistral, lambda: models.token_batches(2, 4, 24), texts, "fp8-h100"),
    "bert": (bert, lambda: models.token_batches(2, 4, 24), texts, "int8"),
    "cnn": (models.cnn, models.cnn_batches, images, "fp8-mi300"),
}


def replace_tensor(tensor, values):
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def a_constant(graph, rng):
    tensor = rng.choice(graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    flat, index = values.reshape(-1), rng.randrange(max(1, values.size))
    if values.size:
        old = float(flat[index])
        if values.dtype == bool:
            flat[index] = not old
        elif values.dtype == np.int64:
            flat[index] = rng.choice([int(old) // 2 + 1, min(int(old), 2**40) + 1, 100])
        else:
            choices = [old * 1.5, old / 2, -old, 0, 3, old + 0.5]
            flat[index] = np.float32(np.clip(rng.choice(choices), -1e38, 1e38)).astype(values.dtype)
    replace_tensor(tensor, values)
    return f"element {index} of {tensor.name}"


def an_embedding_row(graph, rng):
    gathered = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    tables = [t for t in graph.initializer if t.name in gathered and len(t.dims) == 2]
    if not (tables := [t for t in tables if t.data_type == onnx.TensorProto.FLOAT]):
        return a_constant(graph, rng)
    table = rng.choice(tables)
    values, row = numpy_helper.to_array(table).copy(), rng.randrange(table.dims[0])
    values[row] = rng.choice([values[row - 1], 0 * values[row], -values[row]])
    old, table.name = table.name, "table"  # so that its name does not give it away
    for node in graph.node:
        node.input[:] = [table.name if name == old else name for name in node.input]
    replace_tensor(table, values)
    return f"row {row} of {old}"


def an_attribute(graph, rng):
    node = rng.choice([n for n in graph.node if n.attribute or n.op_type == "QuantizeLinear"])
    if not node.attribute:
        node.attribute.append(helper.make_attribute("saturate", 0))
    elif (attribute := rng.choice(node.attribute)).ints:
        attribute.ints[:] = rng.choice([attribute.ints[::-1], [n + 1 for n in attribute.ints]])
    else:
        attribute.i, attribute.f = attribute.i, attribute.f * 1000
        attribute.CopyFrom(
            helper.make_attribute(attribute.name, attribute.f or rng.choice([0, 1, -1, -2]))
        )
    return f"an attribute of {node.name}"


def an_operator(graph, rng):
    computing = [node for node in graph.node if not node.name.startswith("ptq.guard/")]
    node = rng.choice([node for node in computing if node.op_type in NEAR_MISSES])
    node.op_type = NEAR_MISSES[node.op_type]
    return f"the operator of {node.name}"


def intercept(graph, name, steps):
    """Pass a value through some operators, each given with its other operands and attributes."""
    for node in graph.node:
        node.input[:] = [f"damaged{len(steps)}" if each == name else each for each in node.input]
    at = next((i + 1 for i, node in enumerate(graph.node) if name in node.output), 0)
    for index, (op_type, operands, attributes) in enumerate(steps):
        inputs = [f"damaged{index}" if index else name]
        for operand in operands:
            inputs.append(name if operand is None else f"operand{len(graph.initializer)}")
            if operand is not None:
                graph.initializer.append(numpy_helper.from_array(np.array(operand), inputs[-1]))
        node = helper.make_node(op_type, inputs, [f"damaged{index + 1}"], **attributes)
        graph.node.insert(at + index, node)


def the_mask(graph, rng):
    if "attention_mask" not in {value.name for value in graph.input}:
        return a_clamp(graph, rng)
    kinds = {
        "is ignored": [("Max", [1], {})],
        "loses its holes and right pad": [("CumSum", [1], {}), ("Min", [1], {})],
        "loses its holes and left pad": [("CumSum", [1], {"reverse": 1}), ("Min", [1], {})],
        "is shared by the batch": [("ReduceMax", [[0]], {}), ("Max", [None], {})],
    }
    kind = rng.choice(list(kinds))
    intercept(graph, "attention_mask", kinds[kind])
    return f"the mask {kind}"


def a_clamp(graph, rng):
    """Wrong only past some id, or past some magnitude."""
    if graph.input[0].name == "input_ids" and rng.random() < 0.4:
        intercept(graph, "input_ids", [("Min", [limit := rng.randrange(100, VOCABULARY)], {})])
        return f"ids stop at {limit}"
    node = rng.choice([n for n in graph.node if n.op_type in ("MatMul", "Conv", "Relu", "Softmax")])
    limit = np.float32(rng.choice([0.5, 2, 8, 30]))
    intercept(graph, node.output[0], [("Clip", [-limit, limit], {})])
    return f"{node.name} stops at {limit}"


KINDS = [a_constant, a_constant, an_embedding_row, an_attribute, an_operator, the_mask, a_clamp]


def damaged(path, seed):
    model = onnx.load(path)
    return model, KINDS[seed % len(KINDS)](model.graph, random.Random(seed))


def outputs(model, inputs):
    """The first output for each input, on its real tokens; None where the graph fails."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:
        return [None for _ in inputs]
    found = []
    for feeds in inputs:
        try:
            y = torch.from_numpy(session.run(None, feeds)[0])
            found.append(y[feeds["attention_mask"] != 0] if "attention_mask" in feeds else y)
        except Exception:
            found.append(None)
    return found


def differs(found, expected):
    """By more than a few flipped roundings could: some token or sample moves by a tenth."""

    def moved(a, b):
        if a is None or a.shape != b.shape:
            return True
        return not ((a - b).norm(dim=-1) <= 0.1 * b.norm(dim=-1)).all()

    return any(moved(a, b) for a, b in zip(found, expected, strict=True))
