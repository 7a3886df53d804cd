"""The ONNX exporter. `writing.py` has its steps in order: trace/, then nodes/, then checks/.

`graph.py` and `interface.py` read a written file, and probes/ makes the inputs to check it on.
"""
