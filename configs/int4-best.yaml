# int4 with each block then tuned by gradient: closer to float, several times slower to calibrate.
extends: int4
block_tuning_steps: 100
