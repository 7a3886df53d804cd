# For llama.cpp and Ollama: 5 bits, at the size of their Q5_K_M.
extends: gguf-q4_k_m
mix: q5_k_m
weights: {format: q5_k}
embeddings: {format: q5_k}
quality: {max_kl: 0.1, min_cosine: 0.98}
