# INT8 for vLLM and transformers, through the compressed-tensors export.
extends: fp8-vllm
weights: {format: int8, range: max, sequential: false}
inputs: {format: int8}
