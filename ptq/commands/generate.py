"""`ptq generate`: a checkpoint's answer to a prompt, or its export's, beside the float model's."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands.harness import Result
from ptq.errors import PtqError, warn
from ptq.outputs import is_gguf
from ptq.progress import log


def text(result: Result) -> str:
    name = f"Exported, {result['exported']}" if result["exported"] else "Quantized"
    own, reference = result["quantized"], result["float"]
    if reference is None:
        return _answer(name, own)
    verdict = "The answers are the same."
    if difference := result["first_difference"]:
        after = f", after {difference['after'][-40:]!r}" if difference["after"] else ""
        verdict = (
            f"The answers first differ at token {difference['index'] + 1}{after}: "
            f"{difference['quantized']!r} in place of float's {difference['float']!r}."
        )
    return "\n\n".join([_answer("Float", reference), _answer(name, own), verdict])


def _answer(name: str, answer: Result) -> str:
    count = len(answer["token_ids"])
    length = f"{count} token{'s' * (count != 1)}{'' if answer['ended'] else ', cut off'}"
    return f"{name} ({length}):\n{answer['text']}"


@o.command(text, o.OPTIONAL_MODEL)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    prompt: Annotated[
        str, Option(help="A user's message, if the model has a chat template", metavar="TEXT")
    ],
    exported: Annotated[
        Path | None,
        Option(help="An ONNX, .vmfb or .gguf file, or an exported folder", metavar="PATH"),
    ] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens in an answer", min=1)] = 64,
) -> Result:
    """Print the quantized model's answer to a prompt, or its export's, beside float's."""
    if not prompt.strip():
        raise PtqError("--prompt is empty")
    if exported is not None and not exported.exists():
        raise PtqError(f"the export {exported} does not exist")
    from ptq.checkpoint.manifest import read_manifest
    from ptq.commands import opening
    from ptq.data.preambles import common_length
    from ptq.data.text import position_limit, prompt_ids
    from ptq.models import decoding
    from ptq.models.processors import input_kind, tokenizer_of

    options, reference, why_no_float = shared.model, None, None
    read_manifest(folder)  # a bad checkpoint must not pass for a missing float model
    if exported is not None:
        from ptq.export.formats import format_of

        is_graph = (exported.is_file() and not is_gguf(exported)) or format_of(exported)[0].traces
        options = opening.widened_if(is_graph, folder, options)
    try:
        reference = opening.open_reference(folder, options)
    except PtqError as error:
        if options.model:
            raise
        why_no_float = f"there is no float answer to compare with: {error}"
    if reference is None:
        model = opening.open_checkpoint(folder, options)
    else:
        model = opening.open_pair(folder, options, reference)
    if input_kind(model) not in ("text", "multimodal") or not decoding.generates(model):
        raise PtqError(
            f"{folder} is a {type(model).__name__}, which does not answer a text with a text. "
            "ptq eval compares it with float."
        )
    processor = opening.processor_loader(model, str(folder), options)()
    tokenizer, (ids, templated) = tokenizer_of(processor), prompt_ids(prompt, processor)
    if ids.shape[1] > (limit := position_limit(model, tokenizer)):
        raise PtqError(f"the prompt has {ids.shape[1]} tokens, past the model's limit of {limit}")

    writer, next_scores = model, None
    rooms = {"the model's positions": decoding.room_after(model, ids.shape[1], limit)}
    if exported is not None:
        from ptq.export.generation import open_export

        log.info(f"Loading {exported}")
        writer, next_scores, room = open_export(model, exported, ids)
        rooms |= {f"the fixed shapes of {exported}": room} if room else {}
    most = min(max_new_tokens, *rooms.values())
    if why_no_float:
        warn(why_no_float)

    log.info("Generating")
    settings = model.generation_config  # the same for both, so that only the models differ
    own = decoding.greedy(writer, ids, most, settings, next_scores)
    floats = None if reference is None else decoding.greedy(reference, ids, most, settings)

    def answer(tokens: list[int]) -> Result:
        words = tokenizer.decode(tokens, skip_special_tokens=True)
        return {"text": words, "token_ids": tokens, "ended": decoding.ends(tokens, most, settings)}

    if most < max_new_tokens and not all(answer(each)["ended"] for each in (own, floats or own)):
        tightest = min(rooms, key=rooms.__getitem__)
        warn(f"{tightest} leave room for only {most} of {max_new_tokens} new tokens")
    difference = None
    if floats is not None and floats != own:
        index = common_length(floats, own)
        difference = {
            "index": index,
            "after": tokenizer.decode(own[:index], skip_special_tokens=True),
            "float": tokenizer.decode(floats[index : index + 1]),
            "quantized": tokenizer.decode(own[index : index + 1]),
        }
    return {
        "checkpoint": str(folder),
        "exported": exported and str(exported),
        "chat_template": templated,
        "prompt_ids": ids[0].tolist(),
        "quantized": answer(own),
        "float": floats and answer(floats),
        "first_difference": difference,
    }
