"""Models that take pictures with text."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from PIL import Image

import ptq
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from tests import models

pytestmark = pytest.mark.usefixtures("here")

CAPTIONS = models.sentences(12)
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
PICTURE_TOKENS = 16


def image_processor():
    return hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)


def llava():
    tokenizer = models.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=models.llama(vocab_size=len(tokenizer), tie_word_embeddings=False).config,
        image_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    template = (
        "{% for m in messages %}{{ 'mig' if m.role == 'user' else 'nut' }} "
        "{% for part in m.content %}{{ part.text or '<image>' }} {% endfor %}{% endfor %}"
    )
    processor = hf.LlavaProcessor(
        image_processor(), tokenizer, 4, "default", template, num_additional_image_tokens=1
    )
    return hf.LlavaForConditionalGeneration(config).eval(), processor


def clip():
    text = models._SMALL | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8))
    return model.eval(), hf.CLIPProcessor(image_processor(), models.tokenizer())


@pytest.fixture
def album():
    Path("album").mkdir()
    for index in range(len(CAPTIONS)):
        noise = np.random.default_rng(index).integers(0, 255, (20, 24, 3), np.uint8)
        Image.fromarray(noise).save(f"album/{index}.png")
    rows = (json.dumps({"file_name": f"{i}.png", "text": c}) for i, c in enumerate(CAPTIONS))
    Path("album/metadata.jsonl").write_text("\n".join(rows))


def calibrated(cli, make, data):
    for part in make():
        part.save_pretrained("model")
    result = cli("calibrate", "--model", "model", "--data", data, "--out", "q")
    assert result.code == 0, result.err
    layers = [n for n, m in ptq.load("q").named_modules() if isinstance(m, ptq.QuantLinear)]
    return result.out, {"vision" in name for name in layers if ".layers." in name}


@pytest.mark.parametrize("make", [llava, clip])
def test_both_towers_are_calibrated(album, cli, make):
    out, is_vision = calibrated(cli, make, "album")
    assert is_vision == {True, False}
    assert "Vision tower" not in out
    found = cli("eval", "q", "--data", "album", "--json").json
    assert found["kl"] < 0.01 if make is llava else found["cosine"] > 0.95
    assert cli("verify", "q", "--data", "album", "--samples", 2).code == 0


def test_with_text_alone_the_summary_says_what_stayed_in_float(cli, folders):
    out, is_vision = calibrated(cli, llava, folders.text)
    assert is_vision == {False}
    assert "Vision tower" in out
    assert "stayed in float" in out


def chat(*parts):
    user = {"role": "user", "content": [*parts, {"type": "text", "text": "kab"}]}
    return [user, {"role": "assistant", "content": "lod"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat({"type": "image", "image": "album/3.png"})},
        {"messages": chat({"type": "image_url", "image_url": {"url": "album\\3.png"}})},
        {"messages": chat({"type": "image"}), "images": ["album/3.png"]},
        {"image": "album/3.png", "question": "kab", "answer": "lod"},
        {
            "image": "album/3.png",
            "conversations": [
                {"from": "human", "value": "<image>\nkab"},
                {"from": "gpt", "value": "lod"},
            ],
        },
    ],
)
def test_chats_that_name_pictures_equal_the_processors_own_result(album, row):
    model, processor = llava()
    Path("chat.json").write_text(json.dumps([row]))
    # The length is shorter than the picture, whose tokens do not count against it.
    options = DataOptions("chat.json", seq_len=PICTURE_TOKENS // 2)
    (found,) = read_samples(model, lambda: processor, options, 4).items
    with Image.open("album/3.png") as picture:
        expected = processor(images=picture, text="mig <image> kab nut lod", return_tensors="pt")
    assert expected["input_ids"].shape[1] == PICTURE_TOKENS + 4
    assert all(found[name].equal(expected[name]) for name in ("input_ids", "pixel_values"))


@pytest.mark.parametrize(
    ("make", "row", "message"),
    [
        (llava, {"messages": chat({"type": "image", "url": "https://a.invalid/b.png"})}, "URL"),
        (llava, {"messages": chat({"type": "image", "path": "gone.png"})}, r"gone\.png"),
        (clip, {"text": "kab lod"}, "a picture and a text together"),
    ],
)
def test_a_picture_that_cannot_be_had_is_named(make, row, message):
    model, processor = make()
    Path("rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(ptq.PtqError, match=message):
        read_samples(model, lambda: processor, DataOptions("rows.jsonl"), 4)


def test_kl_leaves_out_the_scores_for_a_pictures_tokens(album):
    (reference, processor), (other, _) = llava(), llava()
    with Image.open("album/0.png") as picture:
        batch = dict(processor(images=picture, text="mig <image> kab lod", return_tensors="pt"))
    p, q = (models.output(m, batch)[0, -3:].double().log_softmax(-1) for m in (reference, other))
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    assert ptq.evaluate(other, reference, [batch]).kl == pytest.approx(expected, rel=1e-4)
