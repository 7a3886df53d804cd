import copy
import pickle

import pytest
import torch
from diffusers import UNet2DModel

import ptq
from tests import models


def test_a_quantized_model_and_its_copies_refuse(tmp_path):
    model = ptq.quantize(models.bert(), models.token_batches(1), models.recipe("int8"))
    ptq.save(model, tmp_path / "q")
    ptq.export_quant_params(model, tmp_path / "params")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), ptq.load(tmp_path / "q")]
    for each in (
        model,
        model.bert,
        *copies,
        ptq.import_quant_params(tmp_path / "params", models.bert()),
    ):
        with pytest.raises(ptq.PtqError, match=r"ptq\.save"):
            each.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_denoiser_refuses(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=4, **blocks)
    ptq.quantize(model, [(torch.randn(1, 3, 8, 8), 5)], models.recipe())
    with pytest.raises(ptq.PtqError, match=r"ptq\.save"):
        model.save_pretrained(tmp_path)


def test_a_model_that_failed_to_quantize_still_saves(tmp_path):
    model = models.bert()
    with pytest.raises(ptq.PtqError):
        ptq.quantize(model, [torch.randn(2, 3)])
    model.save_pretrained(tmp_path)
