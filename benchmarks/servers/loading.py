"""Loads exports with one server's own code, and compares what it then holds with what was meant.

check.py runs this in a process of its own, as:
loading.py vllm|sglang B200|H100 GPUS REPORT EXPORT...
"""

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import comparing
import stand_ins
import torch
import transformers.modeling_utils  # noqa: F401 (before it can take the stand-in for a real GPU)
from safetensors.torch import load_file

Loader = Callable[[Path], Any]


def weights(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        yield from load_file(path).items()


def keep_matches(config_class: Any) -> None:
    """Have each layer keep the scheme that the server's matching finds for it."""
    match = config_class.get_scheme_dict

    def matched(self: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        vars(layer)["matched"] = match(self, layer, *args, **kwargs)
        return layer.matched

    config_class.get_scheme_dict = matched


def vllm_loader(gpus: int) -> Loader:
    stand_ins.pretend_kernels()
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.platforms._current_platform = NonNvmlCudaPlatform()
    from vllm import config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # another process has no stand-ins
    stand_ins.pretend_ranks(parallel_state, gpus)
    keep_matches(compressed_tensors.CompressedTensorsConfig)

    def load(folder: Path) -> Any:
        model = config.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
        parallel = config.ParallelConfig(
            tensor_parallel_size=gpus, distributed_executor_backend="mp"
        )
        settings = config.VllmConfig(model_config=model, parallel_config=parallel)
        with config.set_current_vllm_config(settings):
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(gpus, backend="fake")
            built = initialize_model(settings)
            built.load_weights(weights(folder))
        return built

    return load


def sglang_loader(gpus: int) -> Loader:
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.model_loader import loader

    keep_matches(compressed_tensors.CompressedTensorsConfig)
    stand_ins.pretend_ranks(parallel_state, gpus)
    context = runtime_context.get_context()
    context.override_server_args(tp_size=gpus, device="cuda").install()
    names = ("tp", "pp", "attn_tp", "attn_dp", "attn_cp", "moe_ep", "moe_dp", "moe_tp")
    ranks = {f"{name}_rank": 0 for name in names}
    runtime_context.get_parallel().override_permanently(world_group=parallel_state._WORLD, **ranks)
    parallel_state.initialize_model_parallel(backend="fake")

    def load(folder: Path) -> Any:
        model, how = ModelConfig(str(folder)), LoadConfig()
        built = loader._initialize_model(model, how, loader._get_quantization_config(model, how))
        built.post_load_weights = lambda *_, **__: None  # this repacks weights, with kernels
        built.load_weights(weights(folder))
        return built

    return load


def outcome(load: Loader, folder: Path, gpus: int, places: dict[Path, Any]) -> tuple[str, str]:
    """ok, refused, wrong or unscaled cache, and why. On several GPUs, it only has to load.

    A float model comes before its exports, and leaves the places of its rows in `places`.
    """
    try:
        model = load(folder)
    except Exception as error:
        traceback.print_exc()
        return "refused", " ".join(f"{type(error).__name__}: {error}".split())[:240]
    if gpus > 1:
        return "ok", ""
    meant = torch.load(folder.with_suffix(".pt"))
    if folder.name == "float":
        places[folder.parent] = comparing.float_places(model, meant["weights"])
    elif folder.parent not in places:
        return "refused", "the float model did not load"
    faults = [*comparing.faults(model, meant["layers"], places[folder.parent])]
    scales = comparing.cache_scales(model)
    # With none of the scales, a server writes and reads its cache at 1. That is only less exact.
    is_unscaled = meant["caches"] and all(abs(x) == 1 for own in scales for x in own.values())
    faults += [] if is_unscaled else comparing.cache_faults(scales, meant["caches"])
    if faults:
        return "wrong", f"{faults[0]} ({len(faults)} faults)"
    return "unscaled cache" if is_unscaled else "ok", ""


if __name__ == "__main__":
    server, gpu, gpus, report, *folders = sys.argv[1:]
    missing = stand_ins.MissingPackages(server)
    stand_ins.pretend_gpu(gpu)
    torch.set_default_dtype(torch.bfloat16)
    logging.disable(logging.INFO)
    with torch.no_grad(), stand_ins.OnTheHost():
        load = {"vllm": vllm_loader, "sglang": sglang_loader}[server](int(gpus))
        outcomes, places = {}, {}
        for folder in folders:
            print("Loading", folder, file=sys.stderr)
            outcomes[folder] = outcome(load, Path(folder), int(gpus), places)
    Path(report).write_text(json.dumps([outcomes, sorted(missing.names)]))
