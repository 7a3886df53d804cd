"""Making inputs easier to quantize: smoothing, folds and their proof, and rotations."""
