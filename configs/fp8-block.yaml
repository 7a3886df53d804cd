# FP8 in tiles of 128 by 128, with inputs in groups of 128: for Hopper, MI300 and large mixtures.
extends: mxfp8
weights:
  group_size: 128
  group_rows: 128
  scale_format: float32
  # On Hopper and Blackwell, vLLM would round the weights again to get such scales.
  power_of_two: true
  range: max
  sequential: false
inputs: {group_size: 128, scale_format: float32}
