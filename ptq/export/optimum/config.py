"""A model's config files, written so that transformers 4 reads them with the same meaning.

Optimum runs on transformers 4, which ignores a key that version 5 has renamed and silently takes
its own default. So each such setting is written under its old name too.
"""

import json
from pathlib import Path
from typing import Any

from ptq.execution.batches import float_dtype_of
from ptq.execution.signature import dtype_name
from ptq.models.hugging_face import quiet
from ptq.models.pooling import save_pooling

Json = dict[str, Any]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Some configs still hold these, and Optimum lets them override the generation config.
_GENERATION = ("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")
# For some model types, other names that transformers 4 has for a setting.
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_GEMMA = {"local_rope_theta": "rope_local_base_freq"}
_MODERNBERT = {"rope_theta": "global_rope_theta"}
_OLD_NAMES = {
    **dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), _NEOX),
    **dict.fromkeys(("gemma3_text", "gemma3n_text"), _GEMMA),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), _MODERNBERT),
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "videomae": {"qv_bias": "qkv_bias"},
}


def write_configs(model: Any, folder: Path) -> None:
    """Write config.json, the generation config, and any sentence-transformers files."""
    with quiet():
        config = json.loads(model.config.to_json_string())
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
            config |= {k: getattr(model.generation_config, k) for k in _GENERATION if k in config}
    config |= {"architectures": [type(model).__name__], "dtype": dtype_name(float_dtype_of(model))}
    # In a browser, transformers.js would look for model_quantized.onnx, and for no file of weights.
    is_large = any(folder.glob("onnx/*.onnx_data"))
    config["transformers.js_config"] = {"dtype": "fp32", "use_external_data_format": is_large}
    write_json(folder / "config.json", for_version_4(config))
    save_pooling(model, folder)


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def for_version_4(config: Json) -> Json:
    """The config with the old names added, also in the configs that it holds."""
    config = {key: _value(value) for key, value in config.items()}
    if rope := config.get("rope_parameters"):
        config |= _rope(rope)
    if config.get("model_type") == "phi3" and (scaling := config.get("rope_scaling")):
        # This config takes exactly three keys there, and the original length beside them.
        factors = {key: scaling.get(key) for key in ("short_factor", "long_factor")}
        config["rope_scaling"] = {"type": scaling["rope_type"], **factors}
        config |= {key: scaling[key] for key in scaling.keys() & {_ORIGINAL_LENGTH}}
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    # In version 4, one key says both that T5's head is tied and that its input is scaled.
    if "scale_decoder_outputs" in config or config.get("model_type") == "mt5":
        config["tie_word_embeddings"] = config.get("scale_decoder_outputs", False)
    if config.get("model_type") in ("modernbert", "modernbert-decoder"):
        kinds = [*config["layer_types"][1:], "full_attention"]
        config["global_attn_every_n_layers"] = kinds.index("full_attention") + 1
    renamed = _OLD_NAMES.get(config.get("model_type", ""), {})
    return config | {old: config[new] for new, old in renamed.items() if new in config}


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, dict) and "__float__" in value:  # how version 5 writes infinity
        return float(value["__float__"])
    return for_version_4(value) if isinstance(value, dict) and "model_type" in value else value


def _rope(parameters: Json) -> Json:
    """Version 5 gathers the rotary settings in one dict, or in one for each kind of layer."""
    scaling = dict(parameters.get("full_attention") or parameters)
    old = {key: scaling.pop(key) for key in _NEOX if key in scaling}
    if local := scaling.pop("sliding_attention", parameters.get("sliding_attention")):
        old["local_rope_theta"] = local["rope_theta"]
    is_plain = scaling.get("rope_type", "default") == "default" and len(scaling) <= 1
    return old | {"rope_scaling": None if is_plain else scaling}
