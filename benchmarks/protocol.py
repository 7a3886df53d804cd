"""The protocol: SmolLM2-135M-Instruct calibrated on WikiText-2, in float32, on one thread."""

import csv
import json
import platform
import statistics
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, OTHER_WINDOWS, LENGTH = 16, 8, 256
SCORES = {
    "KL": ".4f",
    "First 8 windows": ".4f",
    "Code": ".4f",
    "Reviews": ".4f",
    "Perplexity": ".2f",
    "Float perplexity": ".2f",
}
"""What `scores` returns, with each figure's format."""

Batch = dict[str, torch.Tensor]


def load_model(model: str | Path = MODEL, **options: Any) -> Any:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, **options
    ).eval()


def windows(data: Path, split: str, count: int = WINDOWS, model: str = MODEL) -> list[Batch]:
    """The first windows of a split, tokenized as one string with no special tokens."""
    text = (data / "wikitext-2" / f"{split}.txt").read_text(encoding="utf-8")
    return _cut(text, transformers.AutoTokenizer.from_pretrained(model))[:count]


def test_texts(data: Path, count: int = WINDOWS, model: str = MODEL) -> list[list[Batch]]:
    """The windows to score on: `count` of WikiText, and 8 each of code and of film reviews."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # The middle of each of the standard library's largest modules.
    modules = Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")
    largest = sorted(modules, key=lambda path: -path.stat().st_size)[:OTHER_WINDOWS]
    whole = (_cut(path.read_text(encoding="utf-8"), tokenizer) for path in largest)
    with (data / "sst2" / "dev.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        reviews = _cut("\n".join(row["sentence"] for row in rows), tokenizer)
    code = [each[len(each) // 2] for each in whole]
    return [windows(data, "test", count, model), code, reviews[:OTHER_WINDOWS]]


def _cut(text: str, tokenizer: Any) -> list[Batch]:
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return [{"input_ids": window[None].clone()} for window in ids.split(LENGTH)]


def as_written(recipe: Any, *changes: str) -> Any:
    """The recipe without its ceiling, so that a figure is its own and not that of a repair."""
    import ptq  # not at the top, since the peers' environment lacks it

    return ptq.Recipe.load(recipe, [*changes, "quality=none"])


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


def log_probabilities(model: Any, batch: Batch) -> torch.Tensor:
    return model(**batch, use_cache=False).logits[0].log_softmax(-1)


def compare(p: torch.Tensor, q: torch.Tensor, batch: Batch) -> torch.Tensor:
    """One window's KL, loss and float's loss, from float's log-probabilities `p` and ours, `q`."""
    losses = [-s[:-1].gather(1, batch["input_ids"].T[1:]).mean() for s in (q, p)]
    return torch.stack([(p.exp() * (p - q)).sum(-1).mean(), *losses])


def scores(model: Any, texts: list[list[Batch]], expected: Iterable[torch.Tensor]) -> list[float]:
    """`SCORES`, on `test_texts`. `expected` has float's log-probabilities for each window."""
    floats = iter(expected)
    with torch.no_grad():
        wiki, code, reviews = (
            torch.stack([compare(next(floats), log_probabilities(model, b), b) for b in text])
            for text in texts
        )
    kls = [each[:, 0].mean().item() for each in (wiki, wiki[:OTHER_WINDOWS], code, reviews)]
    return [*kls, *wiki[:, 1:].mean(dim=0).exp().tolist()]


def accuracy(
    quantize: Callable[..., Any], data: Path, name: str = MODEL, count: int = WINDOWS
) -> list[float]:
    """`SCORES`, and calibration's time in float passes, all measured without ptq."""
    model, batches = load_model(name), windows(data, "valid", model=name)
    texts = test_texts(data, count, name)
    one_pass = float_pass(model, batches[:4]) * len(batches) / 4
    with torch.no_grad():
        expected = [log_probabilities(model, batch) for text in texts for batch in text]
    passes = cpu_seconds(lambda: quantize(model, batches)) / one_pass
    return [*scores(model, texts, expected), passes]


def prompt_timer(model: Any, batch: Batch) -> Callable[[], float]:
    return lambda: cpu_seconds(lambda: model(**batch, use_cache=False))


def ratios(
    timer_of: Any, reference: Any, models: dict[str, Any], batch: Any, count: int = 7
) -> dict[str, float]:
    """Each model's time over the reference's: the median of `count` turns, after a warm-up."""
    timers = [timer_of(model, batch) for model in (reference, *models.values())]
    with torch.no_grad():
        turns = [[timer() for timer in timers] for _ in range(count + 1)][1:]
    return {n: statistics.median(t[i] / t[0] for t in turns) for i, n in enumerate(models, 1)}


def run_script(python: str | Path, script: str | Path, *arguments: Any) -> Any:
    """Run a script in a process of its own, and return the JSON that it prints last."""
    command = [str(word) for word in (python, script, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(
            f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-2000:]}"
        )
    return json.loads(done.stdout.splitlines()[-1])


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def machine() -> str:
    torch.set_num_threads(1)
    isa = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {isa}, one thread, torch {torch.__version__}"
