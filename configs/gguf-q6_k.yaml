# For llama.cpp and Ollama: 6 bits, at the size of their Q6_K.
extends: gguf-q4_k_m
mix: null
weights: {format: q6_k}
embeddings: {format: q6_k}
quality: {max_kl: 0.05, min_cosine: 0.99}
