"""How many words a speech model gets wrong, against the data's transcripts."""

import re
from typing import Any

from ptq.data.inputs import Inputs
from ptq.errors import needing, warn
from ptq.models.decoding import transcript
from ptq.progress import bar


def word_error_rate(model: Any, samples: Inputs) -> float | None:
    """Over the samples that have a transcript, with case and punctuation ignored."""
    with needing("speech", "a word error rate"):
        import jiwer

    known = zip(samples.items, map(_words, samples.transcripts), strict=True)
    if not (pairs := [(item, said) for item, said in known if said]):
        warn("no word error rate: the data has no transcripts")
        return None
    heard = [
        transcript(model, item, samples.reading.tokenizer) for item, _ in bar("Transcribing", pairs)
    ]
    return float(jiwer.wer([said for _, said in pairs], list(map(_words, heard))))


def _words(text: str | None) -> str:
    return " ".join(re.findall(r"\w+(?:'\w+)*", (text or "").casefold().replace("\u2019", "'")))
