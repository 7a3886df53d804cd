"""The program, and the list of its commands. Each command's file imports torch only as it runs."""

from importlib import import_module
from typing import Annotated

import typer

from ptq.version import __version__

_FILES = "calibrate export verify import_ eval tune finetune bench report inspect recipes"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _file in _FILES.split():
    app.command(_file.rstrip("_"))(import_module(f"ptq.commands.{_file}").main)


def _version(asked: bool) -> None:
    if asked:
        print(f"ptq {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """Quantize a trained PyTorch model to FP8 or INT8, and export it with proof of equivalence."""
