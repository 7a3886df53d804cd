# NVFP4 for NVIDIA Blackwell: e2m1 weights and inputs, with an e4m3fn scale for each 16.
extends: int4
weights: {format: e2m1, group_size: 16, scale_format: e4m3fn}
inputs: {format: e2m1, granularity: token, scaling: dynamic, group_size: 16, scale_format: e4m3fn}
smoothing: {alpha: auto}
