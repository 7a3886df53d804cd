# For llama.cpp and Ollama: the usual choice, at the size of their Q4_K_M.
server: llama.cpp
mix: q4_k_m
weights: {format: q4_k, range: weighted, rounding: gptq, sequential: true, guided: true}
inputs: {format: none}
smoothing: {alpha: none}
operators: [linear]
quantize_head: true
embeddings: {format: q4_k}
expert_tokens: all
