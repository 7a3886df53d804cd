"""`tune` and `finetune` on a mixture of experts."""

import pytest
import torch

import ptq
from ptq.execution.patching import twin_of
from ptq.layers.experts import experts_in
from tests import models
from tests.experts.mixtures import KINDS, expert_layers, mixture

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
PLAIN = models.recipe("int8", alpha="none", expert_tokens="all")


@pytest.mark.parametrize("family", KINDS)
def test_tune_moves_all_the_experts_of_a_module_together(family):
    model, batches = mixture(family, num_hidden_layers=2), models.token_batches(6, 4)
    name, stacked = next((n, m) for n, m in model.named_modules() if n.endswith(".experts"))
    stacked.down_proj.data *= 10
    original, coarse = twin_of(model), {"match": f"{name}.1.*", "weights": {"format": "e5m2"}}
    recipe = PLAIN | {"include": "*.experts.*", "overrides": [coarse]}
    loss = ptq.evaluate(ptq.quantize(twin_of(model), batches[:3], recipe), original, batches[3:]).kl
    result = ptq.tune(model, batches, recipe, max_kl=loss / 4)
    assert result.ok and result.recipe.exclude == (f"{name}.*",)
    assert len(result.float_layers) == len(expert_layers(model)) == 8
    assert model.get_submodule(name) is stacked and len(experts_in(model)) == 1
    again = ptq.quantize(original, batches[:3], result.recipe)
    assert torch.equal(models.output(again, batches[0]), models.output(model, batches[0]))


@pytest.mark.parametrize("family", KINDS)
def test_finetune_rounds_the_experts_again(family):
    model, batches = mixture(family), models.token_batches(8, 8)
    reference = twin_of(model)
    ptq.quantize(model, batches[:2], PLAIN | {"include": "*.experts.*"})
    result = ptq.finetune(model, reference, batches, held_out=batches, steps=2)
    assert result.rerounded and result.after.kl < result.before.kl
