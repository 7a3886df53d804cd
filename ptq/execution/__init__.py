"""Calling a model: batches, hooks, paging and spooling; and running its ONNX file."""
