"""Tiny random models for each of Optimum's classes, each with a function that makes a batch."""

import torch
import transformers as hf

from tests.models import VOCABULARY

_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "vocab_size": len(VOCABULARY)}
_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_STACK |= {"num_attention_heads": 2, "initializer_range": 0.3}
_TEXT = _IDS | _STACK | {"max_position_embeddings": 64}
_BOTH = _IDS | {"d_model": 16, "decoder_start_token_id": 2, "init_std": 0.3}
_BOTH |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_BOTH |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
_T5 = _IDS | {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "num_layers": 1}
_T5 |= {"decoder_start_token_id": 0, "tie_word_embeddings": False}
_WHISPER = _BOTH | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 48}
_WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}
_WAVES = _STACK | {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (3, 2)}
_WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_VIT = _STACK | {"image_size": 8, "patch_size": 4}
DECODER = _TEXT | {"num_key_value_heads": 1, "num_hidden_layers": 2}


def maker(name, settings, **changes):
    def make():
        cls = getattr(hf, name)
        return cls(cls.config_class(**settings | changes)).eval()

    return make


def right_padded():
    ids = torch.randint(4, len(VOCABULARY), (3, 9))
    mask = (torch.arange(9) < torch.tensor([[9], [6], [4]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def left_padded():
    return {name: tensor.flip(1) for name, tensor in right_padded().items()}


def pairs():
    return right_padded() | {"token_type_ids": (torch.arange(9) > 2).long().repeat(3, 1)}


def choices():
    return {name: torch.stack([t, t.flip(0)]) for name, t in pairs().items()}


def images():
    return {"pixel_values": torch.randn(3, 3, 8, 8)}


def waves():
    return {"input_values": torch.randn(3, 400)}


def spectra():
    return {"input_features": torch.randn(3, 8, 20)}


def padded_frames():
    mask = (torch.arange(40) < torch.tensor([[40], [30], [17]])).long()
    return {"input_features": torch.randn(3, 40, 8), "attention_mask": mask}


def captioner():
    encoder, decoder = hf.ViTConfig(**_VIT), hf.TrOCRConfig(**_BOTH)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        encoder, decoder, decoder_start_token_id=2, pad_token_id=0
    )
    return hf.VisionEncoderDecoderModel(config).eval()


ZOO = {
    "features": (maker("BertModel", _TEXT), pairs),
    "classes": (maker("BertForSequenceClassification", _TEXT), pairs),
    "tokens": (maker("RobertaForTokenClassification", _TEXT), right_padded),
    "answers": (maker("BertForQuestionAnswering", _TEXT), pairs),
    "choices": (maker("BertForMultipleChoice", _TEXT), choices),
    "masked": (maker("BertForMaskedLM", _TEXT), right_padded),
    "images": (maker("ViTForImageClassification", _VIT), images),
    "ctc": (maker("Wav2Vec2ForCTC", _WAVES), waves),
    "sounds": (maker("Wav2Vec2ForSequenceClassification", _WAVES), waves),
    "llama": (maker("LlamaForCausalLM", DECODER), left_padded),
    "gpt2": (maker("GPT2LMHeadModel", _TEXT), left_padded),
    # Optimum guesses the size of this one's heads wrongly, and the number of the next one's.
    "qwen3": (maker("Qwen3ForCausalLM", DECODER, head_dim=12, num_hidden_layers=1), left_padded),
    "gemma2": (maker("Gemma2ForCausalLM", DECODER, head_dim=8, sliding_window=6), left_padded),
    "t5": (maker("T5ForConditionalGeneration", _T5), right_padded),
    "bart": (maker("BartForConditionalGeneration", _BOTH), right_padded),
    "whisper": (maker("WhisperForConditionalGeneration", _WHISPER), spectra),
    "speech2text": (
        maker(
            "Speech2TextForConditionalGeneration", _BOTH, input_feat_per_channel=8, conv_channels=16
        ),
        padded_frames,
    ),
    "trocr": (captioner, images),
}
