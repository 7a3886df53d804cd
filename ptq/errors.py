"""Errors and warnings, and the helpers that word them."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class PtqError(Exception):
    """The base of every error that a user can cause."""


class VerificationError(PtqError):
    """A check failed. For an export's equivalence checks, `verdict` holds every result."""

    def __init__(self, message: str, verdict: Any = None) -> None:
        super().__init__(message)
        self.verdict = verdict


class QualityError(VerificationError):
    """No repair brings the quantized model within its recipe's ceiling."""


class PtqWarning(UserWarning):
    """The work went on, but its result may not be what the user expects."""


_COLLECTORS: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


@contextmanager
def warnings_kept(apart: bool = False) -> Iterator[list[str]]:
    """Collect ptq's warnings, which are still shown. With `apart`, no outer list gets them."""
    messages: list[str] = []
    token = _COLLECTORS.set((messages,) if apart else (*_COLLECTORS.get(), messages))
    try:
        yield messages
    finally:
        _COLLECTORS.reset(token)


def warn(message: str) -> None:
    """Issue a `PtqWarning`, and add its message once to each open `warnings_kept` list."""
    for messages in _COLLECTORS.get():
        messages += [] if message in messages else [message]
    warnings.warn(message, PtqWarning, stacklevel=2)


def cause(error: BaseException) -> str:
    """Another library's exception as one line."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    return (text[:400] + "..." if len(text) > 400 else text) or type(error).__name__


@contextmanager
def explained(what: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Re-raise an exception of type `kind` as `PtqError("what: cause")`.

    Wrap this around another library's code wherever the user's input can make that code fail.
    """
    try:
        yield
    except PtqError:
        raise
    except kind as error:
        raise PtqError(f"{what}: {cause(error)}") from error


@contextmanager
def needing(extra: str, job: str) -> Iterator[None]:
    """Wrap the import of a library that only one of ptq's extras installs."""
    try:
        yield
    except ImportError as error:
        advice = f"pip install 'ptq-toolkit[{extra}]'"
        raise PtqError(f"{job} needs the extra {extra}: {advice} ({cause(error)})") from error


def nearest(name: str, choices: Iterable[str], count: int = 3) -> list[str]:
    """The `count` choices most like `name`, best first, to suggest in a message."""
    return difflib.get_close_matches(name, list(choices), n=count, cutoff=0.0)


def listing(names: Sequence[str], most: int = 6, between: str = ", ") -> str:
    """Names for a message, cut short when there are many."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest
