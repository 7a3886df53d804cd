# 4-bit integer weights in groups of 128, with FP8 inputs: for vLLM on NVIDIA Hopper.
extends: int4
weights: {group_size: 128, via_fp8: true}
inputs: {format: e4m3fn, granularity: token, scaling: dynamic}
