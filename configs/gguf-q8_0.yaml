# For llama.cpp and Ollama: 8 bits, and the quickest to calibrate.
extends: gguf-q4_k_m
mix: null
weights: {format: q8_0, rounding: sampled}
embeddings: {format: q8_0}
