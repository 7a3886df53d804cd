"""Running any model on any batch: inputs, outputs, padding and temporary changes."""
