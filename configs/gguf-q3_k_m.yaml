# For llama.cpp and Ollama: 3 bits, at the size of their Q3_K_M.
extends: gguf-q4_k_m
mix: q3_k_m
weights: {format: q3_k}
embeddings: {format: q3_k}
quality: {max_kl: 0.4, min_cosine: 0.95}
