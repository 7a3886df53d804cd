"""From statistics to one quantized layer: ranges, rounding and bias correction."""
