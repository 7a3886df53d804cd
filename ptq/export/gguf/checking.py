"""Checking a GGUF file against the model: its tensors, its keys, and what llama.cpp makes of it."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, Verdict
from ptq.equivalence.readback import check_equal
from ptq.errors import PtqError
from ptq.export.gguf import files
from ptq.export.gguf.by_name import ROPE_DIVISORS
from ptq.export.gguf.contents import FROM_TEMPLATE
from ptq.export.gguf.llama_cpp import check_in_llama_cpp
from ptq.export.gguf.reading import placement_in
from ptq.export.gguf.weights import Placement, weights_of
from ptq.models.gguf_metadata import metadata_of, rope_divisors
from ptq.progress import bar

_FILE = "(file)"


def check_file(
    model: nn.Module, tokenizer: Any, path: Path, placement: Placement | None = None
) -> Verdict:
    """`placement` is the writer's. Without it, it is worked out from the file."""
    findings, file, weights = Findings(), files.opened(path), weights_of(model)
    try:
        placement = placement or placement_in(file, model, weights)
        if FROM_TEMPLATE not in file.fields:
            _check_keys(metadata_of(model, tokenizer), file, findings)
            stored = (next(files.decoded(t))[0] for t in file.tensors if t.name == ROPE_DIVISORS)
            check_equal(findings, _FILE, next(stored, None), rope_divisors(model), ROPE_DIVISORS)
    except PtqError as reason:
        findings.fail(_FILE, "read-back", str(reason))
        return findings.verdict()
    for tensor in bar("Reading back", [each for each in file.tensors if each.name in placement]):
        ours = chain.from_iterable(weights[s.name].values(s.rows) for s in placement[tensor.name])
        if _are_equal(files.decoded(tensor), ours):
            findings.add(tensor.name, "read-back", 0.0, 0.0)
        else:
            findings.fail(tensor.name, "read-back", "it does not decode to the checkpoint's values")
    check_in_llama_cpp(model, tokenizer, path, findings)
    return findings.verdict()


def _check_keys(expected: Mapping[str, Any], file: Any, findings: Findings) -> None:
    """The architecture's keys have to be just these: a stray one could scale RoPE."""
    of_the_model = f"{expected['general.architecture']}.rope."
    for key in {*expected, *(name for name in file.fields if name.startswith(of_the_model))}:
        ours, theirs = expected.get(key), key in file.fields and file.fields[key].contents()
        is_float = isinstance(ours[0] if isinstance(ours, list) and ours else ours, float)
        if key in file.fields and theirs == (np.float32(ours).tolist() if is_float else ours):
            findings.add(key, "read-back", 0.0, 0.0)
        else:
            findings.fail(key, "read-back", "it is not the checkpoint's")


def _are_equal(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether two runs of values are the same, however each is cut into parts."""
    others, ahead = iter(second), torch.empty(0)
    for part in first:
        while len(ahead) < part.numel() and (more := next(others, None)) is not None:
            ahead = torch.cat([ahead, more.flatten()])
        if not torch.equal(part.flatten(), ahead[: part.numel()]):
            return False
        ahead = ahead[part.numel() :]
    return not len(ahead) and next(others, None) is None
