"""The ONNX exporter. `writing.py` has its steps in order."""
