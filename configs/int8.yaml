# Symmetric INT8 weights and inputs, for nearly any hardware.
extends: fp8-mi300
# Nearly all the error is in the inputs, so sampled GPTQ would gain nothing.
weights: {format: int8, range: max, rounding: nearest}
inputs: {format: int8, align: false}
