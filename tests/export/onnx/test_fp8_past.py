"""A KV cache in e4m3fnuz, in a graph for IREE. test_iree.py runs one in IREE itself."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from transformers import DynamicCache

import ptq
from ptq.execution.batches import as_batch
from ptq.execution.onnx_session import session_of_export
from ptq.export.onnx.iree import tools as iree_tools
from ptq.models import past
from ptq.models.kv_cache import cache_scales
from tests import models


@pytest.mark.filterwarnings("ignore:IREE was not run")
def test_the_past_holds_the_codes_of_the_checkpoints_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    batches, path = models.token_batches(1), tmp_path / "m.onnx"
    recipe = models.recipe(kv_cache="e4m3fnuz", attention=True, include="*.o_proj")
    model = ptq.quantize(models.llama(num_hidden_layers=1), batches, recipe, target="iree")
    (scales,) = cache_scales(model).values()
    assert scales.q_scale is None  # attention rounds the queries
    shapes = {"input_ids": (1, "sequence")}
    ptq.export_onnx(model, batches[0], path, "iree", with_past=True, shapes=shapes, half=False)

    ids, session = torch.randint(5, 50, (1, 9)), session_of_export(path)
    inputs = past.first_step(model, as_batch({"input_ids": ids[:, :8]}), session.inputs)
    _, *present = session.run(inputs).values()
    step = ids[:, 8:], torch.ones_like(ids), torch.tensor([[8]]), *present
    logits, *present = session.run(dict(zip(session.inputs, step, strict=True))).values()
    expected = model(ids, cache=(cache := DynamicCache())).logits
    assert models.distance(logits, expected[:, 8:]) < 0.01
    held = cache.layers[0].keys, cache.layers[0].values
    for found, values, scale in zip(present, held, scales[:2], strict=True):
        codes = (values / scale).detach().numpy().astype(ml_dtypes.float8_e4m3fnuz)
        differing = found.view(torch.uint8).numpy() != codes.view(np.uint8)
        assert differing.mean() < 0.02  # a tie may round either way

    proto = onnx.load(path)  # a Clip that cuts only what no probe reaches
    (bound,) = (t for t in proto.graph.initializer if t.name.endswith(".v.cache_largest"))
    bound.CopyFrom(numpy_helper.from_array(np.float32(220), bound.name))
    onnx.save(proto, path)
    assert "self_attn.v (range" in str(ptq.verify(model, batches, path))


def test_other_caches_are_refused_by_name(tmp_path):
    batches = models.token_batches(1)
    with pytest.raises(ptq.PtqError, match=r"another format than e4m3fnuz.*`kv_cache: e4m3fnuz`"):
        ptq.quantize(models.llama(), batches, models.recipe(kv_cache="e5m2"), target="iree")
    for keys, message in (
        ({"kv_cache": "e4m3fn"}, "`kv_cache: e4m3fnuz`"),
        ({"kv_cache": "e4m3fnuz", "exclude": "*"}, "needs a quantized layer too"),
    ):
        model = ptq.quantize(models.llama(num_hidden_layers=1), batches, models.recipe(**keys))
        with pytest.raises(ptq.PtqError, match=message):
            ptq.export_onnx(model, batches[0], tmp_path / "m.onnx", "iree")
