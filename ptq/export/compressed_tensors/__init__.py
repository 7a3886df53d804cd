"""The format that vLLM and transformers load."""
