"""The inputs that an ONNX file is checked on."""
