"""INT8 in ONNX Runtime against the float export, with onnxruntime's quantize_dynamic beside it.

python benchmarks/onnx_speed.py DATA [--model NAME ...] [--recipe NAME ...]
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import protocol
import torch
from accuracy import CLASSIFIERS, batches_of
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import ptq
from ptq.execution.batches import as_batch
from ptq.execution.patching import twin_of
from ptq.execution.resizing import resized
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.probes.calls import Probes
from ptq.export.onnx.speed import write_float
from ptq.models.loading import ModelOptions, load_float_model

TOKENS = 128
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DATA = {MINILM: next(iter(CLASSIFIERS.values()))} | CLASSIFIERS
PEERS = "quantize_dynamic", "quantize_dynamic on ptq's rewritten graph"
PEER_OPTIONS = {"per_channel": True, "reduce_range": True}


def session_of(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def timer(path: Path, feed: dict[str, Any]) -> Any:
    session = session_of(path)
    return lambda: protocol.cpu_seconds(lambda: session.run(None, feed))


def cosine(path: Path, reference: Any, batches: list[Any]) -> float:
    """The mean cosine between the file's mean-pooled embeddings and float's."""
    session, cosines = session_of(path), []
    for inputs in (batch.kwargs for batch in batches):
        found = session.run(["last_hidden_state"], {k: t.numpy() for k, t in inputs.items()})[0]
        states = torch.from_numpy(found), reference(**inputs).last_hidden_state
        pooled = ((each * inputs["attention_mask"][..., None]).sum(dim=1) for each in states)
        cosines.append(torch.cosine_similarity(*pooled))
    return torch.cat(cosines).mean().item()


def peer(source: Path, out: Path, **options: Any) -> None:
    """After the step that its docs advise, which lets it quantize a tied head too."""
    onnx.save(onnx.load(source), out)  # that step loses external weights
    quantization.quant_pre_process(out, out, skip_symbolic_shape=True)
    quantization.quantize_dynamic(out, out, **PEER_OPTIONS, **options)


def measure(name: str, recipes: list[str], data: Path, folder: Path) -> None:
    reference = load_float_model(ModelOptions(name, "cpu"))
    if name == protocol.MODEL:
        fitted, scored = ([*map(as_batch, protocol.windows(data, s))] for s in ("valid", "test"))
    else:
        fitted = batches_of(reference, data / DATA[name][0], 128, labelled=False)
        count = 128 if name == MINILM else 10**4
        scored = batches_of(reference, data / DATA[name][1], count, labelled=False)
    fitted, scored = list(fitted), list(scored)
    paths = {kind: folder / f"{kind}.onnx" for kind in ("float", *recipes, *PEERS)}
    for recipe in recipes:
        model = ptq.quantize(twin_of(reference), fitted, protocol.as_written(recipe))
        ptq.export_onnx(model, fitted[0], paths[recipe])
    like, plain = Graph(paths[recipe]), folder / "plain.onnx"
    batch = Probes(model, like, fitted).plain()
    write_float(reference, batch, like, True, paths["float"])
    # The peer would take the standard Attention for its own operator of that name.
    peer(paths["float"], paths[PEERS[1]], op_types_to_quantize=["MatMul", "Gather", "Conv"])
    if name == MINILM:  # the graph that this model's users start from
        paths["float"] = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        quantization.quantize_dynamic(paths["float"], paths[PEERS[0]], **PEER_OPTIONS)
    else:
        write_float(reference, batch, like, False, plain)
        peer(plain, paths[PEERS[0]])

    one = {
        key: t[:1] if t.dim() > 2 else resized(t[:1], 1, TOKENS)
        for key, t in fitted[0].kwargs.items()
    }
    feed = {key: t.numpy() for key, t in one.items()}
    turns = 15 if name == protocol.MODEL else 100
    for kind, ratio in protocol.ratios(timer, paths.pop("float"), paths, feed, turns).items():
        if name == MINILM:
            loss = f"cosine {cosine(paths[kind], reference, scored):.4f}"
        else:
            loss = f"KL {ptq.evaluate(paths[kind], reference, scored).kl:.4f}"
        size = f"{paths[kind].stat().st_size / 1e6:.1f}"
        protocol.row(name.partition("/")[2], kind, f"{1 / ratio:.3f}", size, loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=[*list(DATA)[:3], protocol.MODEL])
    parser.add_argument("--recipe", nargs="+", default=["int8-onnxruntime-fast"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(protocol.machine(), f"onnxruntime {onnxruntime.__version__}\n", sep=", ")
    protocol.row("Model", "Quantized by", "Speed-up over float", "MB", "From float")
    for name in arguments.model:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            measure(name, arguments.recipe, arguments.data, Path(folder))


if __name__ == "__main__":
    main()
