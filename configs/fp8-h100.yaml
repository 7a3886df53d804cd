# FP8 for NVIDIA Ada, Hopper and Blackwell, and AMD MI350: e4m3fn weights and inputs.
extends: fp8-mi300
weights: {format: e4m3fn}
inputs: {format: e4m3fn}
