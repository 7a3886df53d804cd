# int8 with GPTQ rounding and shifted inputs: closer to float, slower to calibrate.
extends: int8
weights: {rounding: gptq}
inputs: {shift: true}
