# For llama.cpp and Ollama: 4-bit codes that are closer near zero, at the size of their IQ4_NL.
extends: gguf-q4_k_m
mix: iq4_nl
weights: {format: iq4_nl}
embeddings: {format: iq4_nl}
