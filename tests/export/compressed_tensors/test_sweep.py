"""Every architecture is exported so that transformers loads it, or is refused by name."""

import pytest
import torch

import ptq
from ptq.execution.batches import as_batch
from ptq.export.compressed_tensors.checking import verify_folder
from tests import models
from tests.export.compressed_tensors.folders import loaded, published, stored
from tests.test_architectures import ARCHITECTURES, batches_for, build

REFUSED = {
    "GPT2LMHeadModel": "a layer other than nn.Linear",
    "MobileNetV2ForImageClassification": "runs a head in float",
    "Dinov2Model": "transformers cannot load a quantized Dinov2Model",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_export_takes_the_place_of_its_source(name, tmp_path):
    model, out = published(build(name), tmp_path / "float"), tmp_path / "out"
    batches = batches_for(model)
    if name in REFUSED:
        with pytest.raises(ptq.PtqError, match=REFUSED[name]):
            ptq.export_compressed_tensors(ptq.quantize(model, batches, "fp8-vllm-dynamic"), out)
        return
    ptq.export_compressed_tensors(ptq.quantize(model, batches[:2], "fp8-vllm-dynamic"), out)
    source, export = stored(tmp_path / "float"), stored(out)
    for key, tensor in source.items():
        if not (name.startswith("Llama4") and ".experts." in key):  # it gets a tensor for each
            assert export[key].shape == tensor.shape
            assert export[key].dtype in (tensor.dtype, torch.float8_e4m3fn), key
    with torch.no_grad():
        found, expected = (m(**batches[3])[0] for m in (loaded(out, type(model)), model))
    has_experts = any(".experts." in key for key in export)  # their inputs stay in float there
    assert models.distance(found, expected) < (0.2 if has_experts else 0.03)
    assert (verdict := verify_folder(model, [as_batch(batches[3])], out)).ok, verdict
