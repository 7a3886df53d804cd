"""The ONNX nodes that take the place of each quantized layer in a traced graph."""
