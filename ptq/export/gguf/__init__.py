"""GGUF, the file that llama.cpp and Ollama load. Start at writing.py."""
