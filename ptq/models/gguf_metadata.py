"""The architectures whose GGUF file ptq writes by itself, and the keys that describe a model there.

Any other model takes its keys from a template: the file that llama.cpp's converter makes of it.
"""

from collections.abc import Callable, Mapping
from math import isclose
from typing import Any, NamedTuple

from torch import Tensor

from ptq.errors import PtqError, warn
from ptq.layers.experts import is_stacked
from ptq.layers.geometry import stock_class
from ptq.models.architecture import describe
from ptq.models.gguf_vocabulary import published_tokenizer, vocabulary_bytes, vocabulary_keys
from ptq.models.processors import own_tokenizer
from ptq.recipe.patterns import matches
from ptq.targets.llama_cpp import ROUTERS

HOW_TO_MAKE_A_TEMPLATE = (
    "Make one from the float model with llama.cpp's converter (python convert_hf_to_gguf.py "
    "MODEL_FOLDER --outtype f16 --outfile f16.gguf), and export with --template f16.gguf"
)
_STATIC_ROPES = ("default", "linear", "yarn", "llama3")
_BYTES_OF_KEYS, _BYTES_TO_LIST_A_TENSOR = 2048, 128


class Family(NamedTuple):
    """What llama.cpp's code for an architecture does, where architectures differ."""

    name: str
    assumes: Mapping[str, Any]
    """The values that it takes some of the config's keys to have."""
    rope: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    """The kinds of RoPE scaling that it can be told. Empty if it has a table of positions."""
    pairs_rows: bool = False
    """Whether the two channels that RoPE turns together are neighbours in its queries and keys."""


_GATED = {"hidden_act": "silu"}
_LLAMA = Family("llama", _GATED, ("default", "dynamic", "linear", "yarn", "llama3"), True)
_GPT2 = {"activation_function": "gelu_new", "add_cross_attention": False}
_GPT2 |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_UNBIASED = {"attention_bias": False, "mlp_bias": False}
FAMILIES = {  # by the class in transformers
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "SmolLM3ForCausalLM": Family("smollm3", _GATED | _UNBIASED, pairs_rows=True),
    "Qwen2ForCausalLM": Family("qwen2", _GATED),
    "Qwen3ForCausalLM": Family("qwen3", _GATED | _UNBIASED),
    "GPT2LMHeadModel": Family("gpt2", _GPT2, rope=()),
}
# The further keys that transformers reads from `rope_parameters`, and llama.cpp's values for them.
_USUAL_ROPE: dict[str, Any] = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "partial_rotary_factor": 1,
}
_USUAL_ROPE |= dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), None)


def family_of(model: Any) -> Family:
    built = describe(model)
    if built is None or built.remote_code or built.name not in FAMILIES:
        raise PtqError(f"ptq has no table for the architecture {type(model).__name__}")
    return FAMILIES[built.name]


def require_usual_config(model: Any) -> None:
    """Refuse a config that llama.cpp would silently not follow, whoever writes the file."""
    if (family := FAMILIES.get(type(model).__name__)) is None:
        return
    config = model.config
    found = {key: getattr(config, key, value) for key, value in family.assumes.items()}
    odd = {key: value for key, value in found.items() if value != family.assumes[key]}
    if rope := family.rope and getattr(config, "rope_parameters", None):
        odd |= {k: rope[k] for k, usual in _USUAL_ROPE.items() if rope.get(k) not in (None, usual)}
        odd |= {} if rope["rope_type"] in family.rope else {"rope_type": rope["rope_type"]}
    uses_rope = list(getattr(config, "no_rope_layers", ()))
    if uses_rope != [(block + 1) % 4 != 0 for block in range(len(uses_rope))]:
        odd["no_rope_layers"] = uses_rope
    if odd:
        keys = ", ".join(f"{key}={value!r}" for key, value in odd.items())
        raise PtqError(f"llama.cpp would compute another model: its {family.name} has no {keys}")


def metadata_of(model: Any, tokenizer: Any) -> dict[str, Any]:
    """The file's keys, with Python values. Raises, with the reason, if a template is needed."""
    family, config = family_of(model), model.config
    heads, width = config.num_attention_heads, config.hidden_size
    # llama.cpp has no sliding window for these, so the file admits only what fits into one.
    lengths = (config.max_position_embeddings, getattr(config, "sliding_window", None))
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": min(filter(None, lengths)),
        "embedding_length": width,
        "attention.head_count": heads,
    }
    if family.rope:
        size = getattr(config, "head_dim", None) or width // heads
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), size)
        keys |= {
            "feed_forward_length": config.intermediate_size,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": size,
            **_rope_keys(config),
        }
    else:
        keys["feed_forward_length"] = config.n_inner or 4 * width
        keys["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    vocabulary = vocabulary_keys(tokenizer, config.vocab_size, stops)
    own = {f"{family.name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": family.name, **own, **vocabulary}


def _rope_keys(config: Any) -> dict[str, Any]:
    """Dynamic scaling needs none, since it starts past the context's length."""
    rope = config.rope_parameters
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": 1.0 * rope["factor"],
        }
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def rope_divisors(model: Any) -> Tensor | None:
    """What Llama 3's scaling divides each of RoPE's frequencies by. None for other kinds."""
    if (getattr(model.config, "rope_parameters", None) or {}).get("rope_type") != "llama3":
        return None
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain: Callable[..., Any] = model.model.rotary_emb.compute_default_rope_parameters
    return plain(model.config)[0] / ROPE_INIT_FUNCTIONS["llama3"](model.config)[0]


def require_same_rope(model: Any, keys: Mapping[str, Any]) -> None:
    """Raise unless a template's keys have the config's RoPE. One may be older than the other."""
    own = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    ropes = [
        each for each in (own, *own.values()) if isinstance(each, dict) and "rope_type" in each
    ]
    if not ropes or any(rope["rope_type"] not in _STATIC_ROPES for rope in ropes):
        return  # the converter works those into other numbers
    factors = [rope["factor"] for rope in ropes if rope["rope_type"] in ("linear", "yarn")]
    ours = {"freq_base": [rope["rope_theta"] for rope in ropes], "scaling.factor": factors or [1]}
    for key, values in ours.items():
        absent = values[0] if key == "freq_base" else 1
        theirs = keys.get(f"{keys['general.architecture']}.rope.{key}", absent)
        if not any(isclose(theirs, value, rel_tol=1e-6) for value in values):
            raise PtqError(f"its rope.{key} is {theirs:g}, and the config has {values[0]:g}")


def check_exportable(model: Any) -> None:
    """Before calibration: refuse what cannot be exported, and warn if a template will be needed."""
    require_usual_config(model)
    try:
        metadata_of(model, published_tokenizer(model))
    except PtqError as reason:
        warn(f"the export to GGUF will need a template, since {reason}. {HOW_TO_MAKE_A_TEMPLATE}.")


def bytes_beyond_tensors(model: Any) -> int:
    """At least what a GGUF file takes beyond the model's tensors as they are in memory."""
    size, tokenizer = _BYTES_OF_KEYS, own_tokenizer(model)
    if tokenizer is not None:  # rows that have no token get a made-up one
        spare = max(0, model.config.get_text_config(decoder=True).vocab_size - len(tokenizer))
        size += vocabulary_bytes(tokenizer) + 32 * spare
    tokens = getattr(model, "get_input_embeddings", lambda: None)()
    for name, module in model.named_modules():
        # llama.cpp has float32 for all but the usual matrices: norms, positions, routers and so on.
        is_usual = stock_class(module) and not any(matches(each, [name]) for each in ROUTERS)
        is_usual = is_usual or module is tokens or is_stacked(module)
        widened = (p for p in module.parameters(recurse=False) if p.dim() == 1 or not is_usual)
        size += _BYTES_TO_LIST_A_TENSOR + sum((4 - p.element_size()) * p.numel() for p in widened)
    return size
