"""Tracing a model to an ONNX graph, with a placeholder for each quantized layer."""
