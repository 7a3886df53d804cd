"""Measuring a quantized model: its distance from float, each layer's error, and its speed."""
