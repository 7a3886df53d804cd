# INT8 for vLLM and transformers, through the compressed-tensors export.
extends: fp8-vllm
# Without limit_pairs, sums saturate on x86 CPUs that lack VNNI.
weights: {format: int8, range: max, sequential: false, limit_pairs: true}
inputs: {format: int8}
