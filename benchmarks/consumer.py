"""Score a compressed-tensors folder with its consumer's code and none of ptq's. Prints JSON.

python benchmarks/consumer.py DATA MODEL TEST_WINDOWS FOLDER CACHE
"""

import gc
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import protocol
import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors import safe_open


def float_outputs(name: str, batches: list[protocol.Batch], cache: Path) -> list[Path]:
    """A file of float's log-probabilities for each window, so that one model is held at a time."""
    cache.mkdir(parents=True, exist_ok=True)
    model, paths = None, []
    for batch in batches:
        key = hashlib.sha256(f"{name} {batch['input_ids'].tolist()}".encode()).hexdigest()
        path = cache / f"{key[:16]}.pt"
        if not path.exists():
            model = protocol.load_model(name) if model is None else model
            unfinished = path.with_suffix(f".{os.getpid()}")
            torch.save(protocol.log_probabilities(model, batch), unfinished)
            unfinished.replace(path)
        paths.append(path)
    return paths


def load_export(folder: Path) -> Any:
    # An export with rotations has a key that makes transformers refuse it. They are added below.
    settings = transformers.AutoConfig.from_pretrained(folder)
    groups = settings.quantization_config["config_groups"]
    for name, group in groups.items():
        groups[name] = {k: v for k, v in group.items() if not k.startswith("not for transformers")}
    # Not with run_compressed=False, which would leave the layers' inputs in float.
    model = protocol.load_model(folder, config=settings)
    model.hf_quantizer.compressor.decompress_model(model)
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):  # as NVFP4 and MX decompress
            parameter.data = parameter.data.float()

    # transformers ignores rotations. The weights have their half already; add the inputs' half.
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if transforms := config["quantization_config"].get("transform_config"):
        for group in transforms["config_groups"].values():
            group["apply"] = [step for step in group["apply"] if step["location"] == "input"]
        apply_transform_config(model, TransformConfig.model_validate(transforms))
    return model


def quantized_layers(model: Any) -> dict[str, Any]:
    """Every linear layer but the head. One that computes in float would flatter the score."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }
    assert layers, "the model has no linear layers"
    for name, layer in layers.items():
        scheme = getattr(layer, "quantization_scheme", None)
        assert scheme and scheme.weights, f"{name} is not quantized"
        if scheme.input_activations:
            x = torch.randn(1, 1, layer.in_features)
            plain = torch.nn.functional.linear(x, layer.weight, layer.bias)
            error = (layer.forward(x) - plain).norm() / plain.norm()  # forward skips the rotation
            assert error > 1e-4, f"{name} leaves its input in float"
    return layers


def bits_per_weight(folder: Path, layers: dict[str, Any]) -> float:
    """All that the files hold for these layers, scales included, but for their biases."""
    size, found = 0, set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                layer, _, tensor = key.rpartition(".")
                if layer in layers and tensor != "bias":
                    size += file.get_tensor(key).nbytes
                    found.add(layer)
    assert found == set(layers), f"the files lack {sorted(set(layers) - found)}"
    return 8 * size / sum(layer.weight.numel() for layer in layers.values())


def main(data: str, name: str, count: str, folder: str, cache: str) -> Any:
    texts = protocol.test_texts(Path(data), int(count), name)
    paths = float_outputs(name, [batch for text in texts for batch in text], Path(cache))
    gc.collect()  # the float model must be gone before the next is loaded
    model = load_export(Path(folder))
    layers = quantized_layers(model)
    scores = protocol.scores(model, texts, map(torch.load, paths))
    return *scores, len(layers), bits_per_weight(Path(folder), layers)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(main(*sys.argv[1:])))
