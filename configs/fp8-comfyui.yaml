# FP8 for ComfyUI: linear layers with one scale for the weight and one for the input.
extends: fp8-h100
server: comfyui
operators: [linear]
weights: {granularity: tensor, rounding: gptq}
# A fold would change the weights that LoRAs are added to.
smoothing: {alpha: none}
inputs: {margin: 1}
bias_correction: false
