"""The command line. Each command has one file, with its flags, its work and its text."""

import os

from ptq.commands.app import app
from ptq.commands.harness import run


def main() -> None:
    # torch then asks for huge pages. Small ones are slow to fault in for every large tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    raise SystemExit(run(app))
