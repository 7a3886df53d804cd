"""Folders of ONNX graphs that Optimum's ORTModel classes load. See docs/onnxruntime.md."""
