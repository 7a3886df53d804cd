"""Compiling an ONNX file with IREE, and checking what it makes of the file."""
