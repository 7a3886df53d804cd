# Symmetric INT8 weights and inputs, for nearly any hardware.
extends: fp8-mi300
weights: {format: int8, range: max}
inputs: {format: int8}
