"""What a server does to particular layer names. The recipe key `server` chooses a table."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ptq.recipe import comfyui_rules, vllm_rules
from ptq.recipe.patterns import matches


class Server(NamedTuple):
    name: str
    fused: tuple[tuple[str, ...], ...]
    """The layers that it runs as one, as endings of names under one parent. The first match wins.

    They are quantized alike or not at all, and share each scale that covers a whole tensor.
    """
    in_float: Mapping[str, tuple[str, ...]]
    """For each kind of layer that it cannot run quantized, the patterns of its names."""
    takes_embeddings: bool = False
    """Whether its export can hold quantized embeddings."""
    shares_inputs: bool = False
    """Whether each pass over an input costs it time, so that there should be few.

    Layers with one input then get one multiplier. A linear layer is shifted only if it has no
    multiplier of its own to apply, or is a tied head, whose matmul dwarfs that pass.
    """

    def fused_groups(self, names: Collection[str]) -> list[list[str]]:
        """The sets of two or more of `names` that the server runs as one layer."""
        groups, left = [], dict.fromkeys(names)
        for endings in self.fused:
            parents = dict.fromkeys(
                name.removesuffix(ending)
                for name in left
                for ending in endings
                if f".{name}".endswith(f".{ending}")
            )
            for parent in parents:
                if len(group := [parent + e for e in endings if parent + e in left]) > 1:
                    groups.append(group)
                    for name in group:
                        del left[name]
        return groups

    def why_float(self, name: str) -> str | None:
        """Why the server needs this layer in float, if it does."""
        for kind, patterns in self.in_float.items():
            if any(matches(pattern, [name]) for pattern in patterns):
                return f"{self.name} runs {kind} in float"
        return None


VLLM = Server("vLLM", vllm_rules.FUSED, vllm_rules.IN_FLOAT)
SERVERS = {
    "vllm": VLLM,
    "comfyui": Server("ComfyUI", comfyui_rules.FUSED, {}),
    "onnxruntime": Server("ONNX Runtime", (), {}, takes_embeddings=True, shares_inputs=True),
}
