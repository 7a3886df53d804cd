"""An encoder-decoder's two halves, each called on its own, with the names that Optimum uses."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from ptq.errors import PtqError
from ptq.execution.patching import patched
from ptq.models.past import PAST


def as_encoder(model: Any) -> AbstractContextManager[None]:
    """Make the model run only its encoder, and return `last_hidden_state`."""
    encoder = model.get_encoder()

    def forward(**inputs: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": encoder(**inputs)[0]}

    return patched("forward", [(model, forward)])


def as_decoder(model: Any) -> AbstractContextManager[None]:
    """Make the model run only its decoder and head, and return `logits` and `present`.

    Layer N caches the decoder's own tokens as `present.N.decoder.key` and `.value`, and the
    encoder's output as `present.N.encoder.key` and `.value`. A later step takes all four back as
    `past_key_values.N...`. It returns only the first two, since the others never change.
    """
    original = model.forward
    cache_name = "cache" if "cache" in inspect.signature(original).parameters else PAST

    def forward(
        input_ids: Tensor,
        attention_mask: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
        **past: Tensor,
    ) -> dict[str, Tensor]:
        from transformers import DynamicCache, EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        # Without a config, so that a sliding window drops nothing.
        caches: dict[str, Any] = {"decoder": DynamicCache(), "encoder": DynamicCache()}
        for index in range(len(past) // 4):
            for side, cache in caches.items():
                name = f"{PAST}.{index}.{side}"
                cache.update(past[f"{name}.key"], past[f"{name}.value"], index)
        inputs: dict[str, Any] = {cache_name: EncoderDecoderCache(*caches.values())}
        if encoder_attention_mask is not None:
            inputs["attention_mask"] = encoder_attention_mask
        logits = original(
            decoder_input_ids=input_ids,
            decoder_attention_mask=attention_mask,
            encoder_outputs=BaseModelOutput(last_hidden_state=encoder_hidden_states),
            use_cache=True,
            **inputs,
        ).logits
        layers = len(caches["decoder"].layers)
        if not layers or layers != len(caches["encoder"].layers):
            raise PtqError("the decoder keeps another state than keys and values for each layer")
        outputs = {"logits": logits}
        for index in range(layers):
            for side in ("decoder",) if past else caches:
                layer, name = caches[side].layers[index], f"present.{index}.{side}"
                outputs |= {f"{name}.key": layer.keys, f"{name}.value": layer.values}
        return outputs

    return patched("forward", [(model, forward)])
