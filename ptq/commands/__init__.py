"""The command line. Each command has one file, with its flags, its work and its text."""

import os

from ptq.commands.app import app
from ptq.commands.harness import run


def main() -> None:
    # Make torch ask for transparent huge pages. Faulting in small pages for large tensors is slow.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    raise SystemExit(run(app))
