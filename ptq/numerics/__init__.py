"""Formats, schemes, quantized values and transforms: pure functions of tensors."""
