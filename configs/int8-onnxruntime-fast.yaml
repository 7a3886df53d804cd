# The smallest and fastest graph for ONNX Runtime on a CPU: INT8 in the embeddings and the head too.
extends: int8-onnxruntime
server: onnxruntime
embeddings: {format: int8}
quantize_head: true
weights: {rounding: gptq, limit_pairs: true}
inputs: {shift: true}
