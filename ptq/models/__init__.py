"""Loading and describing models. The only importer of transformers and diffusers."""
