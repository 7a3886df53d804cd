# INT8 that runs on ONNX Runtime's integer kernels, convolutions included.
extends: int8
smoothing: {fold: true}
quantize_conv_outputs: true
