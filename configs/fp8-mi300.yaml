# FP8 for AMD MI300: e4m3fnuz weights and inputs.
weights: {format: e4m3fnuz, granularity: channel, range: weighted, rounding: sampled}
inputs: {format: e4m3fnuz, granularity: tensor, scaling: static, range: max, align: true}
smoothing: {alpha: auto, fold: false}
bias_correction: true
quantize_head: false
include: ["*"]
