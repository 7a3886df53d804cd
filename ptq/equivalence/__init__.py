"""Proving that QDQ, QOp and an ONNX graph compute the same thing. See docs/equivalence.md."""

from ptq.equivalence.checks import verify
from ptq.equivalence.verdict import Verdict
