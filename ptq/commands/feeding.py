"""Showing the user what a model was fed. It holds a sample, so it goes into no file."""

from typing import TYPE_CHECKING, Any

from ptq.commands.harness import Result

if TYPE_CHECKING:
    from ptq.data.samples import Samples


def fields(model: Any, samples: "Samples") -> Result:
    from ptq.models.processors import media_beside_text

    return {
        "encoding": ", ".join(samples.reading.encodings) or None,
        "columns": samples.reading.columns,
        "samples": len(samples),
        "tokens": samples.tokens(),
        "pictures": samples.pictures() if "images" in media_beside_text(model) else None,
        "start": samples.start(),
    }


def counts(fed: Result) -> str:
    tokens = f", {fed['tokens']:,} tokens" if fed["tokens"] else ""
    pictures = "" if fed["pictures"] is None else f", {fed['pictures']} with pictures"
    return f"{fed['samples']} samples{tokens}{pictures}"


def own_rows(own: Result) -> list[list[str]]:
    """A table row on the samples that the model wrote, or on why it wrote none."""
    if own["left_out"]:
        return [["Own samples", f"left out, since {own['left_out']}"]]
    chats = f", {own['chats']} of them with a chat" if own["chats"] else ""
    if own["are_the_data"]:
        return [["Own samples", f"the model wrote all these{chats}, as there is no --data"]]
    added = f"also {own['samples']} that the model wrote, {own['tokens']:,} tokens{chats}"
    return [["Own samples", added]] if own["samples"] else []


def rows(fed: Result) -> list[list[str]]:
    """Table rows. The sample is quoted as Python would, which escapes what does not print."""
    columns = fed["columns"] and f"columns {', '.join(map(repr, fed['columns']))}"
    how = "; ".join(filter(None, (fed["encoding"], columns)))
    return [*([["Read as", how]] if how else []), ["First sample", repr(fed["start"])]]
