import pytest
import torch
import transformers as hf

import ptq
from ptq.export.onnx.checks.cache import check_decoder
from tests import models
from tests.test_architectures import HEADS

PLAIN = models.recipe("int8", quality="none")


def test_float16_convolutions_with_quantized_outputs_export(tmp_path):
    batches = [{"pixel_values": b["pixel_values"].half()} for b in models.image_batches(1)]
    recipe = PLAIN | {"fold_batchnorm": True, "quantize_conv_outputs": True}
    model = ptq.quantize(models.resnet().half(), batches, recipe)
    assert ptq.export_onnx(model, batches[0], tmp_path / "m.onnx").ok


@pytest.mark.parametrize(
    ("name", "keys", "state"),
    [
        ("Lfm2", {"layer_types": ["conv", "full_attention"]}, "the state of its conv layers"),
        ("Mamba", {}, "the state of its linear_attention layers"),
        ("Rwkv", {"rescale_every": 0}, "a cache of its own kind"),
    ],
)
def test_a_past_is_refused_with_the_state_that_it_would_lack(name, keys, state, tmp_path):
    cls, (batch,) = getattr(hf, f"{name}ForCausalLM"), models.token_batches(1, 1, 4)
    model = ptq.quantize(cls(cls.config_class(**HEADS | keys)).eval(), [batch], PLAIN)
    with pytest.raises(ptq.PtqError, match=f"needs {state}"):
        ptq.export_onnx(model, batch, tmp_path / "m.onnx", with_past=True)


def test_a_state_that_no_config_declares_fails_the_check_of_the_past():
    (batch,) = models.token_batches(1)
    model = ptq.quantize(models.llama(num_hidden_layers=1), [batch], PLAIN)
    assert check_decoder(model, batch["input_ids"]).ok
    model.model.norm.register_forward_hook(lambda _, args, y: y + 0.1 * torch.cumsum(y, dim=1))
    assert not check_decoder(model, batch["input_ids"]).ok
