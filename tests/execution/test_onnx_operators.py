"""Each of ONNX's operators in PyTorch gives what ONNX Runtime gives."""

import onnx_ir as ir
import pytest
import torch

from ptq.execution import onnx_nodes
from ptq.execution.onnx_operators import OPERATORS

X, Y = torch.randn(2, 2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
ROW, CHANNELS, LAST = Y[0, 0, 0], Y[0, :, 0, 0], 2**63 - 1
UNARY = "Abs Neg Reciprocal Exp Erf Sin Cos Tanh Sigmoid Relu HardSwish Softplus Identity Flatten"
UNARY += (
    " GlobalAveragePool Transpose Shape Squeeze Gelu HardSigmoid LeakyRelu Softmax LogSoftmax Clip"
)
POOL = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 2, 1]}
CASES = [
    *((op, [X], {}) for op in UNARY.split()),
    *(
        (op, [X, ROW], {})
        for op in ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "PRelu", "Equal")
    ),
    *((op, [X.abs()], {}) for op in ("Sqrt", "Log")),
    *((op, [X, [1, -1, 2]], {"keepdims": 0}) for op in ("ReduceMean", "ReduceSum", "ReduceL2")),
    ("Div", [[7, -7], [2, 2]], {}),
    ("Pow", [X, 2], {}),
    ("MatMul", [X, Y.mT], {}),
    ("Where", [X > 0, X, ROW], {}),
    ("Clip", [X, None, 0.5], {}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("Softmax", [X], {"axis": 1}),
    ("LayerNormalization", [X, Y[0, 0], Y[0, 1]], {"axis": 2, "epsilon": 0.5}),
    ("BatchNormalization", [X, CHANNELS, -CHANNELS, CHANNELS + 1, CHANNELS.abs()], {}),
    ("InstanceNormalization", [X, CHANNELS, -CHANNELS], {}),
    ("MaxPool", [X - 9], POOL),
    ("MaxPool", [X], {"kernel_shape": [2, 2]}),
    ("AveragePool", [X], POOL | {"count_include_pad": 1}),
    ("Cast", [3 * X], {"to": ir.DataType.INT32}),
    ("Shape", [X], {"start": 1, "end": -1}),
    ("Reshape", [X, [0, -1, 3]], {}),
    ("Flatten", [X], {"axis": -1}),
    ("Transpose", [X], {"perm": [1, 3, 0, 2]}),
    ("Squeeze", [X[:1, :1], [-3]], {}),
    ("Unsqueeze", [X, [-1, 0, 3]], {}),
    ("Expand", [X[:, :1], [3, 1, 2, 1, 1]], {}),
    ("Concat", [X, Y], {"axis": -2}),
    ("Split", [X], {"axis": 2, "num_outputs": 2}),
    ("Split", [X, [1, 5]], {"axis": -1}),
    ("Slice", [X, [1, -2], [LAST, 9]], {}),
    ("Slice", [X, [-1, 1, -9], [-LAST, 9, -LAST], [3, 2, 1], [-2, 2, -1]], {}),
    ("Slice", [X, [3], [1], [2]], {}),
    ("Gather", [X, -1], {"axis": 1}),
    ("Gather", [X, [[0, -2], [1, 1], [3, 0]]], {"axis": -2}),
    ("Pad", [X, [0, 1, -1, 2, 0, 0, 3, -2], 0.5], {}),
]


@pytest.mark.parametrize(("op", "given", "attributes"), CASES, ids=[op for op, *_ in CASES])
def test_against_onnx_runtime(op, given, attributes, monkeypatch):
    inputs = [None if x is None else torch.as_tensor(x) for x in given]
    values = [None if x is None else ir.val(f"x{i}") for i, x in enumerate(inputs)]
    node = ir.node(
        op, values, attributes, outputs=[ir.val(f"y{i}") for i in range(1 + (op == "Split"))]
    )
    with monkeypatch.context() as patch:
        patch.setattr(onnx_nodes, "_session_of", None)  # so that PyTorch has to compute it
        found = onnx_nodes.computing(node, {"": 20})(*inputs)
    monkeypatch.delitem(OPERATORS, op)
    torch.testing.assert_close(found, onnx_nodes.computing(node, {"": 20})(*inputs))


def test_every_operator_has_a_case():
    assert all("Sequence" in op for op in OPERATORS.keys() - {op for op, *_ in CASES})
    parts = OPERATORS["SplitToSequence"](X, torch.tensor(4), axis=-1)
    last = OPERATORS["SequenceAt"](parts, torch.tensor(-1))
    longer = OPERATORS["SequenceInsert"](parts, last)
    assert torch.equal(
        OPERATORS["ConcatFromSequence"](longer, axis=3), torch.cat([X, X[..., 4:]], 3)
    )
