# For prepare_training: e4m3 forward and e5m2 gradients, each scaled by its own maximum.
operators: [linear]
# On MI300 the layers take the fnuz kinds of these formats.
weights: {format: e4m3fn, granularity: tensor}
inputs: {format: e4m3fn, granularity: tensor, scaling: dynamic}
smoothing: {alpha: none}
training:
  gradients: {format: e5m2, granularity: tensor, rounding: nearest}
  scaling: current
