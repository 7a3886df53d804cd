"""How far recipes as written take encoders from float, which the default ceilings rest on.

python benchmarks/ceilings.py DATA [--recipe NAME ...]
"""

import argparse
import copy
import random
from pathlib import Path
from typing import Any

import protocol
import transformers as hf

import ptq
from ptq.models.loading import ModelOptions, load_float_model

ON_SENTENCES = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
ON_PAIRS = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "cross-encoder/ms-marco-TinyBERT-L2-v2",
    "cross-encoder/stsb-distilroberta-base",
)
SAMPLES, BATCH, QUERY_WORDS = 64, 16, 6


def batches(name: str, data: Path, split: str) -> list[Any]:
    """Sentences of WikiText-2. In a pair, the query is from that sentence or from another."""
    text = (data / "wikitext-2" / f"{split}.txt").read_text(encoding="utf-8")
    fitting = [each for each in text.split(" . ") if 20 <= len(each.split()) <= 30]
    columns = [sentences := random.Random(0).sample(fitting, SAMPLES)]
    if name in ON_PAIRS:
        sources = [sentences[index - index % 2] for index in range(SAMPLES)]
        columns.insert(0, [" ".join(each.split()[:QUERY_WORDS]) for each in sources])
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    parts = ([c[start : start + BATCH] for c in columns] for start in range(0, SAMPLES, BATCH))
    return [dict(tokenizer(*part, padding=True, return_tensors="pt")) for part in parts]


def figure(found: Any) -> str:
    if found.kl is not None:
        return f"KL {found.kl:.4f}"
    if found.score_error is not None:
        return f"{found.relative_score_error:.3f} ({found.rank_correlation:.3f})"
    return f"{found.embedding_cosine:.4f} ({found.worst['embedding_cosine'][0][1]:.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", nargs="+", default=["int8", "fp8-mi300", "int4", "nvfp4"])
    arguments = parser.parse_args()
    print(protocol.machine())
    protocol.row("Model", *arguments.recipe)
    for name in (*ON_PAIRS, *ON_SENTENCES):
        reference = load_float_model(ModelOptions(name, "cpu"))
        fitted, scored = (batches(name, arguments.data, split) for split in ("valid", "test"))
        models = (
            ptq.quantize(copy.deepcopy(reference), fitted, protocol.as_written(recipe))
            for recipe in arguments.recipe
        )
        protocol.row(name, *(figure(ptq.evaluate(model, reference, scored)) for model in models))


if __name__ == "__main__":
    main()
