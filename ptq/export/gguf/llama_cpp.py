"""Having llama.cpp's own programs load a file, cut a text into tokens, and predict them."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq.data.preambles import common_length
from ptq.equivalence import Findings
from ptq.errors import PtqError, explained, warn
from ptq.execution.batches import Batch, call, device_of, float_dtype_of, named_outputs
from ptq.execution.limits import most_positions
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.layers import QuantLayer, quant_layers
from ptq.layers.swap import forwards_replaced
from ptq.models.hugging_face import is_causal_language_model
from ptq.numerics.formats import FORMATS
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.schemes import Scheme
from ptq.progress import log

_TOKENIZE, _PERPLEXITY = "llama-tokenize", "llama-perplexity"
# Tokenizers differ on numbers, contractions, runs of spaces, other scripts and unknown bytes.
_AWKWARD = (
    "It's 1,234,567.89 or 20261 - WE'LL see; don't ask.\n\n\tif x>=10:  \n        y = f(x_1)  # ok"
    "\r\n   naïve café, Straße, привет, γεια, 你好，世界, こんにちは, 안녕, مرحبا 🙂🦙 ...!!! "  # noqa: RUF001
    "camelCaseName HTTPServer a/b/c.txt <b>bold</b> \\n €5\n \n end"
)
_PROSE = (
    "The ferry left the harbour at six, before the market had opened. Most of its passengers were "
    "going to work on the island, where a new school was being built. A teacher counted 24 boxes "
    "of books, and wrote the number in her diary. When the fog lifted, they saw the lighthouse, "
    "two fishing boats, and a line of sheep on the hill. The captain said that the crossing would "
    "take forty minutes, unless the wind turned north. Nobody believed him, because he said so "
    "every morning, and it always took an hour. Coffee was sold at the back, beside a map. "
)
_CONTEXT = 128
_DEPTH = 16.0  # llama-perplexity keeps log-probabilities down to this far below the best
# The KL that is allowed: this many times what 8-bit inputs add, and this share of the KL between
# the predictions and a uniform guess. The share is for its float16 cache and its own GELU.
_TIMES_ROUNDING, _SHARE = 4.0, 2e-4


def check_in_llama_cpp(model: nn.Module, tokenizer: Any, path: Path, findings: Findings) -> None:
    for program, check, run in (
        (_TOKENIZE, "tokens", _check_tokens),
        (_PERPLEXITY, "predictions", _check_predictions),
    ):
        reason = None if shutil.which(program) else f"{program} is not on the PATH"
        if check == "tokens" and tokenizer is None:
            reason = "the checkpoint has no tokenizer to compare with"
        elif check == "predictions" and not is_causal_language_model(model):
            reason = "only a causal language model's predictions can be compared"
        if reason:
            findings.skip(check, reason)
            warn(f"llama.cpp did not check the file's {check}: {reason}")
            continue
        log.info(f"Checking the {check} in llama.cpp")
        try:
            with tempfile.TemporaryDirectory() as scratch:
                run(model, tokenizer, path, Path(scratch), findings)
        except PtqError as error:
            findings.fail("llama.cpp", check, str(error))


def _check_tokens(_: Any, tokenizer: Any, path: Path, scratch: Path, findings: Findings) -> None:
    # A special token comes last. After one, SentencePiece's implementations differ over a space.
    text = _AWKWARD + (tokenizer.eos_token or "")
    printed = _run(_TOKENIZE, path, text, scratch, "--ids", "--no-escape")
    theirs, ours = json.loads(printed.splitlines()[-1]), tokenizer.encode(_AWKWARD)
    ours += [tokenizer.eos_token_id] * bool(tokenizer.eos_token)
    if theirs == ours:
        return findings.add("llama.cpp", "tokens", 0.0, 0.0)
    start = common_length(theirs, ours)
    found, expected = (tokenizer.convert_ids_to_tokens(ids[start:][:3]) for ids in (theirs, ours))
    raise PtqError(f"it cuts a text into {found}, where the tokenizer has {expected}")


def _check_predictions(model: Any, _: Any, path: Path, scratch: Path, findings: Findings) -> None:
    """llama.cpp rounds each layer's input to 8 bits, so it cannot match to the last bit."""
    context, saved = min(_CONTEXT, most_positions(model) or _CONTEXT), scratch / "predictions"
    options = "-c", context, "-b", context, "--chunks", 1, "--kl-divergence-base", saved
    endless = "--override-kv", "tokenizer.ggml.add_eos_token=bool:false"  # or it would not run
    _run(_PERPLEXITY, path, _PROSE * 4, scratch, *options, *endless)
    ids, theirs = _read_predictions(saved)

    def predictions() -> Tensor:
        outputs = named_outputs(
            call(model, Batch((), {"input_ids": ids[None].to(device_of(model))}))
        )
        return outputs["logits"][0, -len(theirs) - 1 : -1].float().cpu()

    with inference(model), full_precision():
        ours = predictions()
        with forwards_replaced(quant_layers(model), _with_rounded_input):
            rounded = predictions()
    if ours.shape != theirs.shape:
        raise PtqError(f"it predicts {theirs.shape[1]} tokens, and the checkpoint {ours.shape[1]}")
    # A checkpoint in half precision has errors of its own.
    share = _SHARE + (8 * torch.finfo(float_dtype_of(model)).eps) ** 2
    tolerance = _TIMES_ROUNDING * _kl(ours, rounded) + share * _kl(ours, torch.zeros_like(ours))
    findings.add("llama.cpp", "predictions", _kl(ours, theirs), tolerance, "KL from the checkpoint")


def _with_rounded_input(_: str, layer: QuantLayer, x: Tensor) -> Tensor:
    """Its kernels give an input an int8 scale for each block of the weight's type."""
    block = GGML_TYPES[layer.record.weights.format].block
    rounding = Quantizer(Scheme(FORMATS["int8"], 1, block), None)
    return layer.qdq_forward(rounding.fake_quantize(x).to(x.dtype))


def _kl(first: Tensor, second: Tensor) -> float:
    """The median over the tokens. Any rounding may send one of them to other experts."""
    p, q = (
        (s - s.amax(1, True)).clamp(min=-_DEPTH).double().log_softmax(1) for s in (first, second)
    )
    return (p.exp() * (p - q)).sum(dim=1).median().item()


def _read_predictions(path: Path) -> tuple[Tensor, Tensor]:
    """The tokens, and the log-probabilities after each in their second half but the last.

    The file has 8 bytes of name, three sizes, and the tokens. Each prediction is then a float32
    step and offset, and a 16-bit number for each token of the vocabulary.
    """
    with explained(f"cannot read what {_PERPLEXITY} wrote"):
        context, size, _ = np.fromfile(path, np.int32, 3, offset=8).tolist()
        ids = np.fromfile(path, np.int32, context, offset=20)
        row = np.dtype([("step", "f4"), ("offset", "f4"), ("codes", "u2", size + size % 2)])
        rows = np.fromfile(path, row, offset=20 + 4 * context).reshape(context - 1 - context // 2)
    scores = rows["codes"][:, :size] * rows["step"][:, None] + rows["offset"][:, None]
    return torch.from_numpy(ids).long(), torch.from_numpy(scores)


def _run(program: str, model: Path, text: str, scratch: Path, *options: object) -> str:
    (file := scratch / "text").write_bytes(text.encode())
    command = [program, "-m", model.absolute(), "-f", file, *options]
    done = subprocess.run(
        [*map(str, command)], capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        errors = [line for line in lines if "error" in line.lower() or "ASSERT" in line]
        raise PtqError(f"{program} failed: {(errors or lines[::-1] or [str(done.returncode)])[0]}")
    return done.stdout
