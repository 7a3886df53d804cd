# fp8-mi300 with GPTQ rounding and shifted inputs: closer to float, slower to calibrate.
extends: fp8-mi300
weights: {rounding: gptq}
inputs: {shift: true}
