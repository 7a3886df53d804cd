"""The benchmark protocol: SmolLM2-135M-Instruct on WikiText-2, in float32, on one thread."""

import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 16, 256

Batch = dict[str, torch.Tensor]


def load_model() -> Any:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def windows(data: Path, split: str, count: int = WINDOWS) -> list[Batch]:
    """The first windows of a split, tokenized as one string with no special tokens."""
    text = (data / "wikitext-2" / f"{split}.txt").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return [{"input_ids": window[None].clone()} for window in ids.split(LENGTH)[:count]]


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def float_pass(model: Any, batches: list[Batch]) -> float:
    """The CPU seconds of one pass, after a warm-up."""

    def run(some: list[Batch]) -> None:
        with torch.no_grad():
            for batch in some:
                model(**batch, use_cache=False)

    run(batches[:1])
    return cpu_seconds(lambda: run(batches))


def machine() -> str:
    isa = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {isa}, one thread, torch {torch.__version__}"
