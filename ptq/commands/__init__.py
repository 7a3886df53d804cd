"""The command line. Each command has one file, with its flags, its work and its text."""

import atexit
import gc
import os
import sys

from ptq.commands.app import app
from ptq.commands.harness import run


def main() -> None:
    # Make torch ask for transparent huge pages. Faulting in small pages for large tensors is slow.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch and transformers makes millions of objects that never become garbage.
    gc.set_threshold(100_000, 20, 20)
    atexit.register(_exit_quickly)  # before the libraries' handlers, so it runs after them
    raise SystemExit(run(app))


def _exit_quickly() -> None:
    """Spare Python its last searches for garbage among those objects, which take a second or two.

    Triton's bindings would then list their own objects as leaked, so stderr ends here.
    """
    gc.freeze()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# CPython keeps frames in chunks of 16 kB, and maps and unmaps a chunk whenever the depth of calls
# crosses its edge, as it does all the time in importing and tracing. A huge frame gets a chunk with
# room for all the calls below it.
main.__code__ = main.__code__.replace(co_stacksize=2**17)
