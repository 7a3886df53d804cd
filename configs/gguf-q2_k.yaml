# For llama.cpp and Ollama: 2 bits, at the size of their Q2_K. Only a large model stays good.
extends: gguf-q4_k_m
mix: q2_k
weights: {format: q2_k}
embeddings: {format: q2_k}
quality: {max_kl: 0.6, min_cosine: 0.93}
