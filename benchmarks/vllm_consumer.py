"""Run an export in vLLM, and compare it with its checkpoint, end to end and layer by layer.

python benchmarks/vllm_consumer.py CHECKPOINT EXPORT VLLM_PYTHON TEXT [--dtype float32]

VLLM_PYTHON is that of an environment with vLLM, which is none of ptq's dependencies.

One flipped rounding grows through a model, so the end-to-end distance is printed beside that
between QDQ and QOp, which differ only in the order of their sums. Then each of ptq's layers gets
the input that vLLM's layer got, which shows any difference other than such flips.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

TOKENS = 128
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def in_vllm(export: str, dtype: str, exchange: str) -> None:
    """Runs in vLLM's environment. Reads token ids from `exchange`, and writes what it computed."""
    import vllm

    ids, calls = torch.load(exchange), {}

    def watch(model: Any) -> None:
        def record(name: str, args: Any, output: Any) -> None:
            calls[name] = (
                args[0].clone(),
                (output[0] if isinstance(output, tuple) else output).clone(),
            )

        for name, module in model.named_modules():
            if name.endswith(("_proj", ".mlp", ".block_sparse_moe")):
                module.register_forward_hook(lambda _, x, y, name=name: record(name, x, y))

    options = {"max_model_len": 2 * TOKENS, "max_logprobs": -1, "enforce_eager": True}
    engine = vllm.LLM(export, dtype=dtype, skip_tokenizer_init=True, **options)
    engine.apply_model(watch)
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (result,) = engine.generate([{"prompt_token_ids": ids}], sampling)
    scores = [
        found[i].logprob for found, i in zip(result.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    torch.save((torch.tensor(scores), calls), exchange)


def compare(arguments: Any) -> None:
    import transformers

    import ptq

    model = ptq.load(arguments.checkpoint).to(getattr(torch, arguments.dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint)
    ids = tokenizer(arguments.text.read_text(encoding="utf-8")[:10_000])["input_ids"][:TOKENS]
    settings = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that hooks can see the layers
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "HF_HUB_OFFLINE": "1",
    }
    with tempfile.NamedTemporaryFile() as exchange:
        torch.save(ids, exchange.name)
        command = [arguments.python, __file__, "--in-vllm", arguments.export, arguments.dtype]
        subprocess.run([*command, exchange.name], env=os.environ | settings, check=True, stdout=2)
        theirs, calls = torch.load(exchange.name)

    def scores(mode: str) -> torch.Tensor:
        logits = ptq.set_mode(model, mode)(torch.tensor([ids])).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0]

    qop, qdq = scores("qop"), scores("qdq")
    print("Median difference of the prompt's log-probabilities from QDQ's:")
    print(f"  vLLM {(theirs - qdq).abs().median():.2g}, QOp {(qop - qdq).abs().median():.2g}")

    errors: dict[str, list[float]] = {}
    for name, (x, y) in calls.items():
        parent, _, last = name.replace("block_sparse_moe", "mlp").rpartition(".")
        ours = [model.get_submodule(f"{parent}.{part}") for part in FUSED.get(last, (last,))]
        if last == "mlp" and not hasattr(ours[0], "experts"):
            continue
        expected = torch.cat([layer(x[None])[0] for layer in ours], dim=-1).float()
        by_token = (y.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
        errors.setdefault("experts" if last == "mlp" else "layers", []).extend(by_token.tolist())
    for kind, found in errors.items():
        values = torch.tensor(found)
        print(
            f"Relative error of {kind} on vLLM's own inputs, over {len(values)} tokens: median "
            f"{values.median():.2g}, {(values > 1e-4).float().mean():.2%} above 1e-4, "
            f"largest {values.max():.2g}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-vllm"]:
        in_vllm(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        for name in ("checkpoint", "export", "python"):
            parser.add_argument(name)
        parser.add_argument("text", type=Path)
        parser.add_argument("--dtype", default="float32")
        with torch.no_grad():
            compare(parser.parse_args())
