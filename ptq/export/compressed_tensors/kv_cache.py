"""Scales for an FP8 cache of keys and values."""

from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batches, collected
from ptq.execution.patching import inference
from ptq.models.past import present_of, tokens_of, with_past
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import Scheme
from ptq.progress import bar

KV_SCHEME = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


def kv_scales(model: nn.Module, batches: Batches) -> dict[str, Tensor]:
    """Calibrate `k_scale` and `v_scale` of each attention module on the quantized model's cache.

    The cache itself is measured, because keys are cached after the rotary embedding and a fold
    rescales the values. The scales leave a factor of two of headroom, which costs FP8 no precision.
    """
    attentions = {
        module.layer_idx: name
        for name, module in model.named_modules()
        if hasattr(module, "layer_idx") and any(hasattr(module, n) for n in ("k_proj", "qkv_proj"))
    }
    largest: dict[str, Tensor] = {}
    with inference(model):
        tokens = [tokens_of(model, batch) for batch in collected(model, batches)]
        with with_past(model):
            for ids, mask in bar("Calibrating the cache", tokens):
                for index, pair in present_of(model, ids, mask).items():
                    if int(index) not in attentions:
                        raise PtqError(f"cannot find the attention module of layer {index}")
                    for kind, cached in pair.items():
                        name = f"{attentions[int(index)]}.{kind[0]}_scale"
                        amax = cached.transpose(1, 2)[mask != 0].abs().max().float().cpu()
                        largest[name] = largest.get(name, amax).maximum(amax)
    if not largest or not all(amax.isfinite() for amax in largest.values()):
        raise PtqError("cannot scale the cache: there is no data, or it gives NaN or infinity")
    scheme = Scheme(FORMATS["e4m3fn"], margin=1)
    return {name: scheme.scale_for(amax).reshape(1) for name, amax in largest.items()}
