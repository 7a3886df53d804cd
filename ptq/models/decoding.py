"""What a model writes for a sample: its answer to a text, or a speech model's transcript."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptq.errors import explained
from ptq.execution.batches import float_dtype_of
from ptq.execution.patching import inference
from ptq.models.hugging_face import is_transformers_model, quiet

NextScores = Callable[[Tensor], Tensor]
"""From the decoder's ids so far, [1, tokens], to the scores of the next token, [1, vocabulary]."""

_ANSWER_TOKENS = 48
_TRANSCRIPT_TOKENS = 192  # half a minute of quick speech
_ROOM_FOR_PROMPT = 5  # for the tokens that name a language and a task


def decoder_inputs(
    model: Any, sample: dict[str, Tensor], answer: list[int] | None = None
) -> dict[str, Tensor]:
    """Make realistic decoder inputs for one sample. Empty unless the model is an encoder-decoder.

    They are the tokens that the model's own `generate` starts with, and then the data's `answer`,
    or else the model's. A model that cannot generate gets the sample's ids, shifted right.
    """
    if not getattr(model.config, "is_encoder_decoder", False):
        return {}
    start = torch.tensor([getattr(model.config, "decoder_start_token_id", None) or 0])
    if not model.can_generate():
        ids = torch.cat([start, sample.get("input_ids", start)[:-1]])
    elif answer:
        prompt = _generated(model, sample, 1)[:-1]
        ids = torch.cat([prompt, torch.tensor(answer)])[: _limit(model)]
    else:
        ids = _generated(
            model, sample, _ANSWER_TOKENS if "input_ids" in sample else _TRANSCRIPT_TOKENS
        )
        ids = ids[:-1]  # the last token is written, and never read
    inputs = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    names = inspect.signature(model.forward).parameters
    return {name: tensor for name, tensor in inputs.items() if name in names}


def writes_text(model: Any) -> bool:
    return model.can_generate() or type(model).__name__.endswith("ForCTC")


def transcript(model: Any, sample: dict[str, Tensor], tokenizer: Any) -> str:
    """Greedy decoding, by `generate` or from the best class of each frame."""
    own = {name: t for name, t in sample.items() if not name.startswith(("decoder_", "labels"))}
    with quiet(), inference(model):
        if not model.can_generate():
            return tokenizer.decode(model(**_batch_of(model, own)).logits[0].argmax(-1))
        ids = _generated(model, own, _TRANSCRIPT_TOKENS)
        return tokenizer.decode(ids, skip_special_tokens=True)


def generates(model: Any) -> bool:
    return is_transformers_model(model) and model.can_generate()


def room_after(model: Any, prompt_length: int, limit: int) -> int:
    """The most tokens that can follow a prompt. The last one is never read, so takes no place."""
    return _limit(model) if model.config.is_encoder_decoder else limit - prompt_length + 1


def greedy(
    model: Any, prompt: Tensor, most: int, settings: Any, next_scores: NextScores | None = None
) -> list[int]:
    """The new tokens of an answer, each the likeliest under the generation config `settings`.

    With `next_scores`, the scores come from there, and the model only applies those settings.
    """

    def loop(_: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, **__: Any) -> Any:
        while next_scores:
            scores = logits_processor(ids, next_scores(ids.cpu()).to(ids.device, torch.float32))
            ids = torch.cat([ids, scores.argmax(dim=-1, keepdim=True)], dim=1)
            if stopping_criteria(ids, scores).all():
                return ids

    options: dict[str, Any] = {"custom_generate": loop} if next_scores else {}
    options |= {"max_new_tokens": most, "do_sample": False, "num_beams": 1}
    options |= {"num_return_sequences": 1, "return_dict_in_generate": False}
    inputs = _batch_of(
        model, {"input_ids": prompt[0], "attention_mask": torch.ones_like(prompt[0])}
    )
    with quiet(), inference(model), explained("the model cannot answer this prompt"):
        model.generation_config = settings  # `inference` puts its own back
        ids = model.generate(**inputs, **options)[0]
    return ids[1 if model.config.is_encoder_decoder else prompt.shape[1] :].tolist()


def sampled(model: Any, prompts: Tensor, draws: Tensor, barred: list[int]) -> Tensor:
    """The prompts, each continued by a token for each column of `draws`, and by none of `barred`.

    A draw is a number from 0 to 1 that picks a token by the model's own probabilities.
    """
    from transformers import GenerationConfig

    draws, never = draws.to(model.device), torch.tensor(barred, dtype=torch.int64).to(model.device)

    def pick(ids: Tensor, scores: Tensor) -> Tensor:
        totals = scores.index_fill(1, never, -torch.inf).softmax(dim=1).cumsum(dim=1)
        target = draws[:, ids.shape[1] - prompts.shape[1], None] * totals[:, -1:]
        return (totals > target).float()  # greedy decoding takes the first of these

    settings = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    ids = prompts.to(model.device)
    with quiet(), inference(model), explained("the model cannot write samples of its own"):
        model.generation_config = settings  # `inference` puts its own back
        mask = torch.ones_like(ids)
        return model.generate(input_ids=ids, attention_mask=mask, logits_processor=[pick]).cpu()


def ends(tokens: list[int], most: int, settings: Any) -> bool:
    """Whether the model itself ended this answer of at most `most` tokens."""
    if len(tokens) == most and settings.forced_eos_token_id is not None:
        return False
    end = settings.eos_token_id
    return tokens[-1] in (end if isinstance(end, list) else [end])


def _limit(model: Any) -> int:
    """The most tokens that the decoder takes."""
    configs = (model.config, model.config.get_text_config(decoder=True))
    keys = ("max_target_positions", "max_position_embeddings")
    return min(filter(None, (getattr(c, key, None) for c in configs for key in keys)), default=512)


def _generated(model: Any, sample: dict[str, Tensor], most: int) -> Tensor:
    """The whole sequence. Asked for a plain tensor, Whisper would leave its first tokens out."""
    most = max(1, min(most, _limit(model) - _ROOM_FOR_PROMPT))
    options = {"max_new_tokens": most, "min_length": 0, "num_beams": 1, "do_sample": False}
    with quiet(), inference(model), explained("the model cannot generate its decoder's input"):
        result = model.generate(**_batch_of(model, sample), **options, return_dict_in_generate=True)
    return result["sequences"][0].cpu()


def _batch_of(model: Any, sample: dict[str, Tensor]) -> dict[str, Tensor]:
    dtype = float_dtype_of(model)
    return {
        k: t[None].to(model.device, dtype if t.is_floating_point() else None)
        for k, t in sample.items()
    }
