"""Reading a text file in the encoding that it was saved in."""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO
from unicodedata import normalize

from charset_normalizer import from_bytes

from ptq.errors import PtqError, cause, explained

# The candidates in order of preference, each with the most garbling that charset-normalizer may
# measure in it. Bytes are not valid UTF by chance, however odd the text, but nearly all are valid
# cp1252. UTF-16 and UTF-32 are candidates only with their byte-order mark.
_CANDIDATES = {"utf_32": math.inf, "utf_16": math.inf, "utf_8": math.inf, "cp1252": 0.8}
_SAMPLE_BYTES = 2**20
_ADVICE = "Save it as UTF-8 or, for --data, name its encoding with --encoding"


def text_encoding(path: Path, named: str | None = None) -> str:
    """Python's name for the encoding that the user `named`, or else for the file's own."""
    if named is not None:
        with explained(f"--encoding {named!r} is not a text encoding, such as utf-8 or cp1251"):
            "\n".encode(named)
        return codecs.lookup(named).name
    head = _sample(path)
    options: Any = {
        "threshold": math.inf,
        "preemptive_behaviour": False,
    }  # text may quote a charset
    matches = from_bytes(head, cp_isolation=list(_CANDIDATES), **options)
    has_nuls = 8 * head.count(0) > len(head)  # valid UTF-8, but binary, or UTF-16 with no mark
    for name, most in _CANDIDATES.items():
        fits = any(match.encoding == name and match.chaos <= most for match in matches)
        if fits and (name in ("utf_16", "utf_32") or not has_nuls):
            return codecs.lookup(name).name
    raise PtqError(
        f"{path} is not text in UTF-8 or cp1252, or in UTF-16 or UTF-32 with a byte-order mark. "
        f"{_ADVICE}, such as cp1251, gbk or utf-16-le."
    )


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open text, gzipped or not, with any byte-order mark dropped and newlines unified."""
    found = text_encoding(path, encoding)
    with _reading(path) as raw, decoding(path, found):
        file = io.TextIOWrapper(raw, encoding=found)
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file


def composed(text: str) -> str:
    """The same text with each accent joined to its letter, where macOS may store them apart."""
    return normalize("NFC", text)


@contextmanager
def decoding(path: Path, encoding: str) -> Iterator[None]:
    """Explain a byte that does not belong to the file's encoding."""
    try:
        yield
    except UnicodeError as error:
        place = ""
        if isinstance(error, UnicodeDecodeError):
            place = f" at {error.object[max(0, error.start - 20) : error.end + 20]!r}"
        raise PtqError(
            f"{path} is not valid {encoding.upper()} text{place}. {_ADVICE}, such as cp1252."
        ) from error


def _sample(path: Path) -> bytes:
    """The start of the file, cut between two characters in every candidate encoding."""
    with _reading(path) as raw:
        head: bytes = raw.read(_SAMPLE_BYTES + 2)
    for end in range(_SAMPLE_BYTES, 0, -4) if len(head) == _SAMPLE_BYTES + 2 else ():
        inside_utf8 = 0x80 <= head[end] <= 0xBF
        inside_utf16 = any(0xDC <= byte <= 0xDF for byte in head[end : end + 2])
        if not (inside_utf8 or inside_utf16):
            return head[:end]
    return head


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            yield raw
    except (OSError, EOFError, zlib.error) as error:
        raise PtqError(f"cannot read {path}: {cause(error)}") from error
