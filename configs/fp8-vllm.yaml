# FP8 for vLLM and transformers, with static input scales. fp8-vllm-dynamic runs on more hardware.
extends: fp8-h100
server: vllm
expert_tokens: all
operators: [linear]
weights: {rounding: gptq, sequential: true}
# The format has no place for a multiplier, or for a bias that the architecture lacks.
smoothing: {fold: only}
bias_correction: false
