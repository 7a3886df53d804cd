"""Proving that an ONNX file computes what the model does. `stages.py` has the checks in order."""
