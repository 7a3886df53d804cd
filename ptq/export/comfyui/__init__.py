"""One safetensors file, with FP8 linear layers as ComfyUI reads them."""
