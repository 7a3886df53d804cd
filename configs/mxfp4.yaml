# MXFP4 for AMD MI350 and NVIDIA Blackwell: e2m1 with a power of two for each 32.
extends: nvfp4
weights: {group_size: 32, scale_format: e8m0}
inputs: {group_size: 32, scale_format: e8m0}
# inputs.rotation: 32 is more accurate, but only vLLM applies it. This one is in the weights.
smoothing: {fold_rotation: true}
