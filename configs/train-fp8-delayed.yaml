# train-fp8 with each scale taken from the maxima of earlier steps.
extends: train-fp8
training: {scaling: delayed, history: 1024, amax: max}
