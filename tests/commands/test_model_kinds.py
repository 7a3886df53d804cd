"""Each kind of model from the command line, with its own kind of data."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import ptq
from tests import models
from tests.test_architectures import build

pytestmark = pytest.mark.usefixtures("here")


def through_every_command(cli, data, *options):
    for command in (
        ("calibrate", "--model", "model", "--out", "q", "--data", data, "--samples", 4, *options),
        ("export", "q", "--out", "q.onnx"),
        ("verify", "q", "--onnx", "q.onnx", "--data", data, "--samples", 1, *options),
        ("eval", "q", "--data", data, "--samples", 2, "--json", *options),
    ):
        result = cli(*command)
        assert result.code == 0, result.err + result.out
    return result.json


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "RobertaForTokenClassification", "T5ForConditionalGeneration"]
)
def test_text_models(cli, name, short_answers):
    build(name).save_pretrained("model")
    models.tokenizer().save_pretrained("model")
    Path("a.csv").write_text("text,label\n" + "".join(f"{s},1\n" for s in models.sentences(20)))
    found = through_every_command(cli, "a.csv")
    assert (found["kl"] < 0.05, found["accuracy"]) == (True, None)


def test_an_encoder_without_a_pooler_does_not_get_a_random_one(cli, folders):
    hf.BertModel(models.bert().config, add_pooling_layer=False).save_pretrained("model")
    models.tokenizer().save_pretrained("model")
    assert through_every_command(cli, folders.text)["cosine"] > 0.99
    assert ptq.load("q").pooler is None


def test_speech_at_any_rate_and_length(cli):
    build("Wav2Vec2ForCTC").save_pretrained("model")
    hf.Wav2Vec2FeatureExtractor(sampling_rate=4000).save_pretrained("model")
    Path("clips").mkdir()
    for index in range(6):
        wave = np.random.default_rng(index).normal(0, 0.1, (2000 + 300 * index, 1 + index % 2))
        soundfile.write(
            f"clips/{index}.{'flac' if index % 3 else 'WAV'}", wave, 8000 + 3025 * index
        )
    assert through_every_command(cli, "clips")["kl"] < 0.05
    assert isinstance(ptq.load("q").wav2vec2.encoder.pos_conv_embed.conv, ptq.QuantConv1d)
    Path("clips/0.WAV").write_text("not a sound")
    assert "0.WAV" in cli("eval", "q", "--data", "clips").err


def sdxl():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    text = hf.CLIPTextConfig(**models._SMALL, projection_dim=16, bos_token_id=0, eos_token_id=1)
    tokenizers = [models.tokenizer() for _ in range(2)]
    for tokenizer in tokenizers:
        tokenizer.model_max_length = 12
    return diffusers.StableDiffusionXLPipeline(
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        hf.CLIPTextModel(text),
        hf.CLIPTextModelWithProjection(text),
        *tokenizers,
        unet,
        diffusers.EulerDiscreteScheduler(),
    )


def test_a_diffusion_pipeline(cli, folders):
    pipeline = sdxl()
    pipeline.save_pretrained("model")
    assert through_every_command(cli, folders.text, "--steps", 3)["cosine"] > 0.98
    layers = json.loads(Path("q/ptq.json").read_text())["layers"]
    prompts, steps, guidance = 4, 3, 2
    assert layers["time_embedding.linear_1"]["statistics"]["rows"] == prompts * steps * guidance

    def image():
        options = {"num_inference_steps": 3, "output_type": "pt"}
        return pipeline("kab lod", generator=torch.Generator().manual_seed(0), **options).images

    expected, pipeline.unet = image(), ptq.load("q")
    assert 0 < models.distance(image(), expected) < 0.2
