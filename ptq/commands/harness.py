"""What every command shares: warnings and errors on stderr, results on stdout, and exit codes."""

import json
import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from ptq.errors import PtqError, PtqWarning, VerificationError, cause

FAILED_CHECK, BAD_INPUT, OUR_FAULT, INTERRUPTED = 1, 2, 3, 130

Result = dict[str, Any]


def run(app: Callable[..., Any], args: list[str] | None = None) -> int:
    """Run the command line, and turn whatever ends it into one message and an exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial output is removed
    try:
        app(args, prog_name="ptq")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            return _fail("interrupted", INTERRUPTED)
        return stop.code if isinstance(stop.code, int) else _fail(str(stop.code), BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except Exception as error:
        if os.environ.get("PTQ_DEBUG"):
            raise
        if _was_interrupted(error):
            return _fail("interrupted", INTERRUPTED)
        if isinstance(error, PtqError):
            return _fail(
                str(error), FAILED_CHECK if isinstance(error, VerificationError) else BAD_INPUT
            )
        if isinstance(error, OSError | MemoryError):
            file = getattr(error, "filename", None)
            where = f" ({file})" if file else ""
            return _fail(cause(error) + where, BAD_INPUT)
        message = f"unexpected {type(error).__name__}: {cause(error)}. PTQ_DEBUG=1 shows where."
        return _fail(message, OUR_FAULT)
    return 0


def _was_interrupted(error: BaseException | None) -> bool:
    """Some libraries turn a Ctrl-C into an error of their own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _fail(message: str, code: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return code


def printable(text: str) -> str:
    """Escape control characters, so that a name from a user's file cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def present(work: Callable[[], Result], as_text: Callable[[Result], str], as_json: bool) -> None:
    """Run `work` with progress on stderr, and print its result. Exit 1 if its "ok" is false."""
    log, handler, messages = logging.getLogger("ptq"), logging.StreamHandler(sys.stderr), []

    def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
        if issubclass(category, PtqWarning) and str(message) not in messages:
            messages.append(str(message))
            log.warning(f"warning: {printable(str(message))}")

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        # A model's own prints must not end up in the JSON.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("always", PtqWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            result = work() | {"warnings": messages}
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
    print(json.dumps(_finite(result), indent=2) if as_json else printable(as_text(result)))
    if not result.get("ok", True):
        raise SystemExit(FAILED_CHECK)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
