"""Experts in DBRX's and JetMoE's layouts."""

import copy

import pytest
import torch
import transformers

import ptq
from ptq.layers.records import record_of
from ptq.layers.rewrites import rewritten_twin


def dbrx():
    config = transformers.DbrxConfig(
        vocab_size=64,
        d_model=32,
        n_heads=2,
        n_layers=1,
        attn_config={"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8},
        ffn_config={"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 3, "moe_top_k": 2},
    )
    return transformers.DbrxForCausalLM(config).eval()


def jetmoe():
    config = transformers.JetMoeConfig(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=1,
        num_key_value_heads=2,
        kv_channels=8,
        intermediate_size=24,
        num_local_experts=3,
    )
    return transformers.JetMoeForCausalLM(config).eval()


@pytest.mark.parametrize("build", [dbrx, jetmoe])
def test_they_are_quantized_saved_and_proven(build, tmp_path):
    model, batches = build(), [{"input_ids": torch.randint(64, (2, 24))} for _ in range(9)]
    original, batch = copy.deepcopy(model), batches.pop()
    torch.testing.assert_close(rewritten_twin(model)(**batch).logits, original(**batch).logits)
    ptq.quantize(model, batches, "int8")
    assert record_of(model).rewritten
    assert all("head" in s.reason or "embedding" in s.reason for s in record_of(model).skipped)
    assert 0 < ptq.evaluate(model, original, [batch]).kl < 1e-3
    ptq.save(model, tmp_path / "q")
    assert torch.equal(ptq.load(tmp_path / "q")(**batch).logits, model(**batch).logits)
    assert ptq.export_onnx(model, batch, tmp_path / "m.onnx")


def test_they_stay_in_float_for_a_server_that_has_no_form_for_them():
    batches = [{"input_ids": torch.randint(64, (2, 24))} for _ in range(9)]
    with pytest.warns(UserWarning, match="of the weights stay in float: .*experts"):
        model = ptq.quantize(dbrx(), batches, target="vllm")
    assert not record_of(model).rewritten
