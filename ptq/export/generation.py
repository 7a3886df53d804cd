"""Generating text with an export, one token at a time, as its consumer would run it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.fixed_shapes import Tensors, run_fitted
from ptq.execution.onnx_session import Session, session_of_export
from ptq.export.formats import format_of
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.iree import tools as iree_tools
from ptq.export.onnx.iree.running import session_in_iree
from ptq.export.optimum.parts import ENCODER, FIRST_STEP, LATER_STEP, WHOLE
from ptq.export.optimum.reading import FolderRunner
from ptq.export.optimum.tasks import DECODER_IDS, DECODER_MASK, MASK
from ptq.layers import quant_layers
from ptq.layers.attention import quant_matmuls
from ptq.models.decoding import NextScores
from ptq.models.hugging_face import config_of, quiet
from ptq.models.past import PAST, empty_past, past_axes
from ptq.outputs import VMFB, graph_of, is_binary_of_its_graph, is_gguf, onnx_kind
from ptq.targets import IREE

Run = Callable[[Tensors], Tensors]
Shapes = Mapping[str, Sequence[object]]

_IDS, _POSITIONS = "input_ids", "position_ids"
_KIND_OF_MODEL = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


class Writer(NamedTuple):
    """What `decoding.greedy` needs to generate with an export."""

    model: Any
    next_scores: NextScores | None = None
    room: int | None = None
    """The most new tokens that the export's fixed shapes hold."""


def open_export(model: Any, path: Path, prompt: Tensor) -> Writer:
    """Open the export of the checkpoint `model`, to answer `prompt`: token ids of shape [1, n]."""
    if path.is_file() and not is_gguf(path):
        return _of_file(model, path, prompt)
    _, reader = format_of(path)
    if path.is_dir():
        _require_same_config(model, path)
    loaded = reader.load(model, path)
    if not isinstance(loaded, FolderRunner):
        return Writer(loaded)
    if loaded.task.kind == "decoder":
        session = loaded.sessions[WHOLE]
        return _of_graph(model, session.run, session.inputs, path, prompt)
    return Writer(model, _in_three_graphs(loaded.sessions, prompt))


def _of_file(model: Any, path: Path, prompt: Tensor) -> Writer:
    """A graph for IREE runs in IREE, and any other in ONNX Runtime."""
    binary = path if onnx_kind(path) == VMFB else None
    if binary and not is_binary_of_its_graph(binary):
        raise PtqError(
            f"{graph_of(binary)} is missing, or {binary} was not compiled from it. The binary "
            "does not name its inputs, so keep the two together."
        )
    graph = Graph(graph_of(binary) if binary else path)
    _require_same_layers(model, graph)
    run: Run
    if graph.target is IREE and iree_tools.is_installed():
        run = session_in_iree(graph, binary).run
    else:
        if graph.target is IREE:
            warn(f"IREE is not installed, so ONNX Runtime runs {graph.path}. Install .[iree]")
        run = session_of_export(graph.path).run
    return _of_graph(model, run, graph.interface.shapes, path, prompt)


def _not_its_export(path: Path, reason: str) -> PtqError:
    return PtqError(f"{path} is not an export of this checkpoint's model: {reason}")


def _require_same_config(model: Any, folder: Path) -> None:
    with quiet(), explained(f"cannot read the config of {folder}"):
        config = config_of(str(folder), model.is_remote_code())
    for key in _KIND_OF_MODEL:
        theirs, ours = (getattr(c.get_text_config(), key, None) for c in (config, model.config))
        if theirs != ours:
            raise _not_its_export(folder, f"its {key} is {theirs}, and the model's is {ours}")


def _require_same_layers(model: Any, graph: Graph) -> None:
    file, layers = graph.path, {call.layer for call in (*graph.sites, *graph.unused)}
    layers -= quant_matmuls(model).keys()
    if foreign := layers - dict(model.named_modules()).keys():
        raise _not_its_export(file, f"the model has no {listing(sorted(foreign), 2)}")
    if differing := layers ^ quant_layers(model).keys():
        warn(f"only one of {file} and the checkpoint quantizes {listing(sorted(differing), 2)}")


def _of_graph(model: Any, run_graph: Run, shapes: Shapes, path: Path, prompt: Tensor) -> Writer:
    length = prompt.shape[1]
    needed = {_IDS, DECODER_IDS} if model.config.is_encoder_decoder else {_IDS}
    pasts = [name for name, _ in past_axes(shapes)]
    if not needed <= shapes.keys() <= {*needed, MASK, DECODER_MASK, _POSITIONS, *pasts}:
        raise PtqError(f"cannot generate from text with {path}, which takes {listing([*shapes])}")
    longest = _fixed(shapes[MASK if pasts else _IDS][1])
    if longest and length > longest:
        raise PtqError(f"the prompt has {length} tokens, and {path} takes at most {longest}")
    if DECODER_IDS in shapes:
        if longest and length < longest and MASK not in shapes:
            raise PtqError(f"{path} has no {MASK}, so it takes only prompts of {longest} tokens")
        room = _fixed(shapes[DECODER_IDS][1])
    else:
        room = longest and longest - length + 1  # the last token is written, and never read
    size = getattr(model.get_output_embeddings(), "out_features", None)

    def run(inputs: Tensors) -> Tensors:
        outputs = run_fitted(run_graph, shapes, {name: inputs[name] for name in shapes})
        if (logits := outputs.get("logits")) is None or logits.dim() != 3:
            raise _not_its_export(path, "it gives no logits for each token")
        if size not in (None, logits.shape[2]):
            raise _not_its_export(path, f"it scores {logits.shape[2]} tokens, and not {size}")
        return outputs

    steps = _with_past(model, run, shapes) if pasts else _without_past(run, shapes, prompt)
    return Writer(model, steps, room)


def _fixed(axis: object) -> int | None:
    return axis if isinstance(axis, int) else None


def _padded(tokens: Tensor, shape: Sequence[object]) -> Tensor:
    """With zeros on the right, up to the length that `shape` fixes, if it fixes one."""
    return F.pad(tokens, (0, (_fixed(shape[1]) or tokens.shape[1]) - tokens.shape[1]))


def _without_past(run: Run, shapes: Shapes, prompt: Tensor) -> NextScores:
    """Each step reads all the tokens again."""

    def next_scores(ids: Tensor) -> Tensor:
        read = prompt if DECODER_IDS in shapes else ids
        inputs = {_IDS: read, MASK: torch.ones_like(read), _POSITIONS: _positions(0, read)}
        inputs |= {DECODER_IDS: ids, DECODER_MASK: torch.ones_like(ids)}
        padded = {name: _padded(inputs[name], shape) for name, shape in shapes.items()}
        return run(padded)["logits"][:, ids.shape[1] - 1]

    return next_scores


def _positions(start: int, ids: Tensor) -> Tensor:
    return torch.arange(start, start + ids.shape[1])[None]


def _with_past(model: Any, run: Run, shapes: Shapes) -> NextScores:
    """Each step reads only new tokens, as many at a time as the graph takes.

    A past of a fixed length is padded on the left, and the new tokens on the right. The mask leaves
    both paddings out.
    """
    past = empty_past(model, shapes, 1)
    places, at_once = _fixed(shapes[next(iter(past))][2]), _fixed(shapes[_IDS][1])
    if places and _POSITIONS not in inspect.signature(model.forward).parameters:
        raise PtqError(
            f"a {type(model).__name__} takes no {_POSITIONS}, so a past of a fixed length cannot "
            "be padded. Export it without --shape, or without --with-past."
        )

    def next_scores(ids: Tensor) -> Tensor:
        while True:
            start = next(iter(past.values())).shape[2]
            gap = 0 if places is None else max(0, places - start)
            start = start if places is None else places - gap
            new = ids[:, start:][:, :at_once]
            stop, real = start + new.shape[1], _padded(torch.ones_like(new), shapes[_IDS])
            inputs = {_IDS: new, _POSITIONS: _positions(start, new)}
            inputs = {name: _padded(tensor, shapes[_IDS]) for name, tensor in inputs.items()}
            inputs[MASK] = F.pad(F.pad(real, (start, 0), value=1), (gap, 0))
            inputs |= {name: F.pad(t[:, :, :start], (0, 0, gap, 0)) for name, t in past.items()}
            outputs = run(inputs)
            past.update({n: t[:, :, gap : gap + stop] for n, t in _as_past(outputs).items()})
            if stop == ids.shape[1]:
                return outputs["logits"][:, : new.shape[1]][:, -1]  # there may be only that one

    return next_scores


def _in_three_graphs(sessions: Mapping[str, Session], prompt: Tensor) -> NextScores:
    """An encoder-decoder as Optimum runs it: the encoder once, a first step, and later steps."""
    mask, past = torch.ones_like(prompt), Tensors()
    states = sessions[ENCODER].run({_IDS: prompt, MASK: mask})["last_hidden_state"]
    encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def next_scores(ids: Tensor) -> Tensor:
        inputs = {_IDS: ids[:, -1:] if past else ids, MASK: torch.ones_like(ids)}
        outputs = sessions[LATER_STEP if past else FIRST_STEP].run(inputs | encoded | past)
        past.update(_as_past(outputs))
        return outputs["logits"][:, -1]

    return next_scores


def _as_past(outputs: Tensors) -> Tensors:
    return {n.replace("present", PAST, 1): t for n, t in outputs.items() if n.startswith("present")}
