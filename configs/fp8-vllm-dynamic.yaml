# FP8 for vLLM's fused kernels, on NVIDIA and AMD: a scale for each channel and for each token.
extends: fp8-vllm
weights: {sequential: false}
inputs: {granularity: token, scaling: dynamic}
