# For llama.cpp and Ollama: evenly spaced 4-bit codes, at the size of their Q4_0.
extends: gguf-q4_k_m
mix: q4_0
weights: {format: q4_0}
embeddings: {format: q4_0}
