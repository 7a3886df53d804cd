# FP8 for vLLM and transformers, through the compressed-tensors export.
extends: fp8-h100
operators: [linear]
weights: {rounding: gptq}
# The format has no place for a multiplier, or for a bias that the architecture lacks.
smoothing: {fold: only}
bias_correction: false
