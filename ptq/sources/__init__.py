"""Where models and data come from. Only this package imports transformers and datasets, late."""
