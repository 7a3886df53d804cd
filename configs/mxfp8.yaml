# MXFP8 for AMD MI350 and NVIDIA Blackwell: e4m3fn with a power of two for each 32.
extends: mxfp4
weights: {format: e4m3fn, guided: false}
inputs: {format: e4m3fn}
smoothing: {alpha: none, fold_rotation: false}
