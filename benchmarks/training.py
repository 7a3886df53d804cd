"""Training from scratch with each training recipe against float, and fine-tuning distilgpt2.

python benchmarks/training.py DATA [--only scratch|finetune]
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import protocol
import torch
import transformers

import ptq

RECIPES = ["train-fp8", "train-fp8-delayed", "train-int8"]
STEPS, BATCH, LENGTH, SEEDS = 300, 8, 64, range(3)


def held_out_loss(train: torch.Tensor, test: torch.Tensor, recipe: str | None, seed: int) -> float:
    """A two-block Llama on bytes, with every linear layer but the head converted."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    )
    if recipe:
        ptq.prepare_training(model, {"extends": recipe, "training": {"seed": seed}})
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS, pct_start=0.1)
    for rows in torch.randint(len(train), (STEPS, BATCH)):
        model(train[rows], labels=train[rows]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        losses = [model.eval()(ids, labels=ids).loss.item() for ids in test[:512].split(BATCH)]
    return statistics.mean(losses)


def scratch(data: Path) -> None:
    print(protocol.machine(), end="\n\n")
    texts = (bytearray((data / "wikitext-2" / f"{s}.txt").read_bytes()) for s in ("valid", "test"))
    splits = [
        torch.frombuffer(t, dtype=torch.uint8).long().unfold(0, LENGTH, LENGTH) for t in texts
    ]
    protocol.row("Recipe", *(f"Seed {seed}" for seed in SEEDS))
    floats = [held_out_loss(*splits, None, seed) for seed in SEEDS]
    protocol.row("float", *(f"{loss:.4f}" for loss in floats))
    for recipe in RECIPES:
        losses = [held_out_loss(*splits, recipe, seed) for seed in SEEDS]
        protocol.row(recipe, *(f"{a / b - 1:+.2%}" for a, b in zip(losses, floats, strict=True)))


def finetune(data: Path) -> None:
    """Calibrated on 16 windows, trained on the next 100, chosen on 8 more, and tested on 16."""
    torch.set_num_threads(2)
    name = "distilbert/distilgpt2"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    valid, test = (
        protocol.windows(data, "valid", 124, name),
        protocol.windows(data, "test", 16, name),
    )
    protocol.row("Start", "Test KL before", "After", "Change", "Minutes on two threads")
    for label, changes in (("int8", []), ("int8, alpha 0.5", ["smoothing.alpha=0.5"])):
        model = ptq.quantize(
            copy.deepcopy(reference), valid[:16], protocol.as_written("int8", *changes)
        )
        before, start = ptq.evaluate(model, reference, test).kl, time.monotonic()
        ptq.finetune(model, reference, valid[16:116], held_out=valid[116:])
        minutes, after = (time.monotonic() - start) / 60, ptq.evaluate(model, reference, test).kl
        change = f"{after / before - 1:+.0%}"
        protocol.row(label, f"{before:.4f}", f"{after:.4f}", change, f"{minutes:.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (scratch, finetune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for name, part in parts.items():
        if arguments.only in (None, name):
            part(arguments.data)


if __name__ == "__main__":
    main()
