# 4-bit integer weights in groups of 64, with inputs in float: for any GPU, and for CPUs.
server: vllm
expert_tokens: all
operators: [linear]
weights:
  format: int4
  group_size: 64
  scale_format: bfloat16
  signed_scales: true
  range: weighted
  rounding: gptq
  sequential: true
  guided: true
inputs: {format: none}
# Beside GPTQ, smoothing gains little, and proving its folds would nearly double the time.
smoothing: {alpha: none, fold: only}
