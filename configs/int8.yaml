# Symmetric INT8 weights and inputs, for nearly any hardware.
extends: fp8-mi300
weights: {format: int8}
inputs: {format: int8}
# INT8's steps are even, so it gains more than FP8 from moving outliers into the weights.
smoothing: {alpha: 0.8}
