"""The program, and the list of its commands. Each command's file imports torch only as it runs."""

from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ptq.version import __version__

_FILES = "calibrate export verify import_ eval generate tune finetune bench report inspect recipes"


def _with_bare_flags(base: type) -> Any:
    """`base`, with a help page that shows no `<bool>` after a flag, which takes no value."""

    def get_params(self: Any, context: Any) -> Any:
        parameters = base.get_params(self, context)  # type: ignore[attr-defined]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters

    return type(base.__name__, (base,), {"get_params": get_params})


app = typer.Typer(
    cls=_with_bare_flags(TyperGroup),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _file in _FILES.split():
    _main = import_module(f"ptq.commands.{_file}").main
    app.command(_file.rstrip("_"), cls=_with_bare_flags(TyperCommand))(_main)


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
    """Quantize a trained PyTorch model to FP8, INT8 or 4 bits, and export it with proof."""
