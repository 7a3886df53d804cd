"""The command line: argument parsing and printing. Heavy imports wait until a command runs."""

from ptq.commands.app import app
from ptq.commands.harness import run


def main() -> None:
    raise SystemExit(run(app))
