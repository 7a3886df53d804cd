# For prepare_training: INT8 with a scale for each row, and gradients rounded stochastically.
extends: train-fp8
weights: {format: int8, granularity: channel}
inputs: {format: int8, granularity: token}
training:
  gradients: {format: int8, granularity: token, rounding: stochastic}
