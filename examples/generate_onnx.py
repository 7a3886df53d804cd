"""Generate text with ONNX Runtime alone, from a decoder that was exported with --with-past.

python examples/generate_onnx.py out/gpt.onnx out/gpt/tokenizer.json "Once upon a time"
"""

import argparse
from collections.abc import Iterator

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def greedy(path: str, prompt: list[int], count: int) -> Iterator[int]:
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    past = {
        value.name: np.zeros(
            (1, value.shape[1], 0, value.shape[3]),
            np.float16 if "float16" in value.type else np.float32,
        )
        for value in session.get_inputs()
        if value.name.startswith("past_key_values.")
    }
    new, length = prompt, len(prompt)
    for _ in range(count):
        inputs = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new), length, dtype=np.int64)[None],
        }
        outputs = dict(zip(names, session.run(None, inputs | past), strict=True))
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        new, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield new[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(arguments.tokenizer)
    ids = tokenizer.encode(arguments.prompt).ids
    print(tokenizer.decode([*ids, *greedy(arguments.model, ids, arguments.tokens)]))
