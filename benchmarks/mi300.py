"""Models from the hub to a binary for MI300 by the default flow, run on IREE's CPU backend.

python benchmarks/mi300.py DATA [--only NAME] [--keep FOLDER]
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import protocol
import torch
import torch.nn.functional as F
from torch import Tensor
from typer.main import get_command

import ptq
from ptq.commands import app, export, run
from ptq.export.onnx.interface import Interface
from ptq.export.onnx.iree import tools as iree_tools
from ptq.models import past
from ptq.models.loading import ModelOptions, load_float_model

VIT, UNET = "google/vit-base-patch16-224", "tiny SDXL UNet"
ATTENTION = {"distilbert/distilgpt2": "none", protocol.MODEL: "e4m3fnuz", VIT: "e4m3fnuz"}
PROMPT_LENGTHS, NEW_TOKENS = (9, 37), 32


def command(*words: Any) -> Any:
    """Run a command of ptq in this process, and return its JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = run(get_command(app), [*map(str, words), "--json"])
    if code:
        raise SystemExit(f"ptq {words[0]} exited with {code}: {printed.getvalue()[:2000]}")
    return json.loads(printed.getvalue())


def exported(folder: Path, *flags: str) -> iree_tools.Session:
    """Export and print the summary. Returns the file on the CPU, as the export compiled it."""
    sessions, compile_for_cpu = [], iree_tools.cpu_session

    def kept(*arguments: Any) -> iree_tools.Session:
        sessions.append(compile_for_cpu(*arguments))
        return sessions[-1]

    start = sum(os.times()[:4])
    with mock.patch.object(iree_tools, "cpu_session", kept):
        result = command("export", folder / "q", "--out", folder / "m.vmfb", *flags)
    print(export.text(result))
    print(f"The export took {sum(os.times()[:4]) - start:.0f} CPU seconds", flush=True)
    return sessions[-2]  # the last one also returns every layer's codes


def generated(session: iree_tools.Session, prompts: list[Tensor], shapes: Any) -> tuple[Any, Any]:
    """Each prompt's greedy tokens, and their scores, from one batch that is padded on the left."""
    longest = max(map(len, prompts))
    ids = torch.stack([F.pad(prompt, (longest - len(prompt), 0)) for prompt in prompts])
    mask = torch.stack([torch.arange(longest) >= longest - len(p) for p in prompts]).long()
    cache, start, scores = past.empty_past(torch.nn.Module(), shapes, len(ids)).values(), 0, []
    for _ in range(NEW_TOKENS):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = ids[:, start:], mask, positions[:, start:], *cache
        logits, *cache = session.run(dict(zip(session.inputs, inputs, strict=True))).values()
        start, ids = ids.shape[1], torch.cat([ids, logits.argmax(-1)], dim=1)
        mask = F.pad(mask, (0, 1), value=1)
        scores.append(logits)
    return ids[:, longest:], torch.cat(scores, dim=1)


def compare(label: str, in_float: Tensor, checkpoint: Tensor, iree: Tensor) -> None:
    def kl(*scores: Tensor) -> Tensor:
        p, q = (each.log_softmax(-1) for each in scores)
        return (p.exp() * (p - q)).sum(-1)

    apart, same = kl(checkpoint, iree), checkpoint.argmax(-1) == iree.argmax(-1)
    print(
        f"{label}: KL from float {kl(in_float, checkpoint).mean():.4f} for the checkpoint and "
        f"{kl(in_float, iree).mean():.4f} for IREE. From the checkpoint {apart.mean():.4f}, at "
        f"worst {apart.max():.4f}, with the same best in {same.sum()} of {same.numel()}",
        flush=True,
    )


def measure(name: str, data: Path, folder: Path) -> None:
    text = ("--data", data / "wikitext-2/valid.txt", "--seq-len", protocol.LENGTH)
    samples = ("--data", data / "imagenet/calibration") if name == VIT else text
    recipe = ("--target", "iree", "--set", f"attention={ATTENTION[name]}", "--samples", 16)
    if not (folder / "q").exists():
        command("calibrate", "--model", name, *samples, *recipe, "--out", folder / "q")
    if name == VIT:
        exported(folder)
    else:
        measure_decoder(name, data, folder, exported(folder, "--with-past", "--last-token"))


def measure_decoder(name: str, data: Path, folder: Path, session: iree_tools.Session) -> None:
    models = load_float_model(ModelOptions(name, "cpu", "float32")), ptq.load(folder / "q")
    size = (folder / "m.vmfb").stat().st_size / sum(p.nbytes for p in models[0].parameters())
    print(f"The binary is {size:.3f} of float32")
    windows = protocol.windows(data, "test", 3, name)[1:]  # the first begins with a heading
    prompts = [w["input_ids"][0, :n] for w, n in zip(windows, PROMPT_LENGTHS, strict=True)]
    shapes, rows = Interface.of_file(folder / "m.vmfb.onnx").shapes, []
    for batch in (prompts[:1], prompts[1:], prompts):
        for prompt, new, scores in zip(batch, *generated(session, batch, shapes), strict=True):
            ids = torch.cat([prompt, new[:-1]])[None]
            rows.append([*(m(ids).logits[0, -NEW_TOKENS:] for m in models), scores])
            compare(f"{len(prompt)} tokens, in a batch of {len(batch)}", *rows[-1])
    compare("All steps", *map(torch.cat, zip(*rows, strict=True)))


def measure_unet(folder: Path) -> None:
    """Random weights, and SDXL's kinds of block and conditioning."""
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    unet: Any = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    batch = {
        "sample": torch.randn(2, 4, 16, 16),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": torch.randn(2, 77, 64),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 32), "time_ids": torch.rand(2, 6)},
    }
    recipe = protocol.as_written("fp8-mi300", "attention=e4m3fnuz")
    ptq.save(ptq.quantize(unet.eval(), [batch], recipe, target="iree"), folder / "q")
    exported(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--keep", type=Path, help="a folder to leave checkpoints and binaries in")
    arguments = parser.parse_args()
    print(protocol.machine())
    for name in (name for name in (*ATTENTION, UNET) if arguments.only in name):
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = (arguments.keep or Path(scratch)) / name.rpartition("/")[2]
            folder.mkdir(parents=True, exist_ok=True)
            measure_unet(folder) if name == UNET else measure(name, arguments.data, folder)


if __name__ == "__main__":
    main()
