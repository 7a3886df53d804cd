# int4 with smoothing, and each block tuned by gradient: closer to float, slower to calibrate.
extends: int4
smoothing: {alpha: auto}
block_tuning_steps: 150
