"""Which tokens calibrate an expert, in memory and streamed."""

import pytest
import torch
from safetensors.torch import load_file

import ptq
from ptq.execution.hooks import inputs_hooked
from ptq.layers.experts import experts_in
from ptq.layers.rewrites import rewritten_twin
from tests import models
from tests.experts.mixtures import FAMILIES, KINDS, expert_layers, mixture

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
PLAIN = models.recipe("int8", alpha="none")


def rows_seen(model):
    return {name: layer.record.statistics.rows for name, layer in expert_layers(model).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_unstacking_keeps_the_outputs_and_the_rows(family):
    model, (batch,) = mixture(family), models.token_batches(1)
    twin = rewritten_twin(model)
    ((name, experts),) = experts_in(twin).items()
    stack = model.get_submodule(name).gate_up_proj[1]
    assert experts.transposed == (family in ("Llama4", "GptOss"))
    weight = experts.get_submodule("1.gate_up_proj").weight
    assert torch.equal(weight, stack.T if experts.transposed else stack)
    assert models.distance(models.output(twin, batch), models.output(model, batch)) < 1e-6


@pytest.mark.parametrize("family", KINDS)
def test_only_routed_tokens_count(family):
    model = ptq.quantize(mixture(family), models.token_batches(4, 4, 16), PLAIN)
    per_token = model.config.num_experts_per_tok
    assert sum(rows_seen(model).values()) == 2 * per_token * 4 * 4 * 16


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("tokens", ["routed", "all"])
@pytest.mark.parametrize("as_function", [False, True])
def test_padding_stays_out(family, tokens, as_function):
    ids, found = torch.randint(4, 60, (12, 24)), []
    mask = torch.arange(24) < torch.arange(12, 24)[:, None]
    padded = {"input_ids": ids, "attention_mask": mask.long()}
    apart = [{"input_ids": row[real][None]} for row, real in zip(ids, mask, strict=True)]
    for batches in ((lambda m: m(**padded)) if as_function else [padded], apart):
        torch.manual_seed(1)
        found.append(ptq.quantize(mixture(family), batches, PLAIN | {"expert_tokens": tokens}))
    assert rows_seen(found[0]) == rows_seen(found[1])
    assert (set(rows_seen(found[0]).values()) == {mask.sum().item()}) == (tokens == "all")
    torch.testing.assert_close(*(model.state_dict() for model in found))


@pytest.mark.parametrize("family", KINDS)
def test_all_tokens_leave_no_expert_without_scales_and_change_no_other_layer(family):
    batch, found = {"input_ids": torch.full((1, 40), 5)}, {}  # every token takes the same route
    for tokens in ("routed", "all"):
        torch.manual_seed(1)
        model, recipe = mixture(family, num_hidden_layers=2), PLAIN | {"expert_tokens": tokens}
        with (
            pytest.warns() if family == "Llama4" or tokens == "routed" else torch.no_grad() as said
        ):
            found[tokens] = ptq.quantize(model, [batch], recipe)
        advised = any("expert_tokens: all" in str(each.message) for each in said or ())
        assert advised == (tokens == "routed")
    assert len(expert_layers(found["routed"])) < len(expert_layers(found["all"])) == 16
    assert all(layer.input_scale is not None for layer in expert_layers(found["all"]).values())
    routed, every = (model.model.layers[1].self_attn.state_dict() for model in found.values())
    torch.testing.assert_close(routed, every, rtol=0, atol=0)


def test_all_tokens_cover_what_a_presorted_expert_really_gets():
    model, batches = mixture("Llama4", num_experts_per_tok=2), models.token_batches(2, 4)
    twin, largest = rewritten_twin(model), {}
    names = {module: name for name, module in twin.named_modules() if name.endswith("_proj")}

    def watch(layer, x):
        largest[names[layer]] = max(largest.get(names[layer], 0), x.abs().max().item())

    with inputs_hooked(names, watch):
        models.output(twin, batches[0]), models.output(twin, batches[1])
    ptq.quantize(model, batches, PLAIN | {"expert_tokens": "all"})
    for name, layer in expert_layers(model).items():
        assert 0.999 * largest[name] <= 127 * layer.input_scale


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("Llama4", "all"), ("DeepseekV3", "routed")],
)
def test_streaming_gives_the_same_tensors(cli, folders, tmp_path, family, tokens):
    mixture(family, num_hidden_layers=2).save_pretrained(tmp_path / "float")
    models.tokenizer().save_pretrained(tmp_path / "float")
    command = ["calibrate", "--model", tmp_path / "float", "--data", folders.text, "--samples", 8]
    command += ["--seq-len", 32, "--recipe", "int8", "--set", f"expert_tokens={tokens}"]
    for out, options in (("whole", ()), ("streamed", ("--low-memory",))):
        result = cli(*command, "--out", tmp_path / out, *options)
        assert (result.code, "do not chain" in result.err) == (0, False), result.err
    whole, streamed = (
        {
            k: t
            for file in (tmp_path / out).glob("*.safetensors")
            for k, t in load_file(file).items()
        }
        for out in ("whole", "streamed")
    )
    torch.testing.assert_close(streamed, whole, rtol=0, atol=0)
    assert len(expert_layers(ptq.load(tmp_path / "streamed"))) == 16
