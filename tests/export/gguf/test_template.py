"""Architectures that take a template. These are laid out here as llama.cpp's converter does it."""

import copy

import gguf
import pytest
import torch

import ptq
from ptq.export.gguf import files, writing
from ptq.models.gguf_vocabulary import vocabulary_keys
from tests import models
from tests.export.gguf import families
from tests.export.gguf.families import needs_llama_cpp

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
KEYS = {"block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 96}
KEYS |= {"attention.head_count": 4, "attention.head_count_kv": 2}
KEYS |= {"attention.key_length": 16, "attention.value_length": 16}


def mixtral():
    return families.model("Mixtral", num_local_experts=3)


def gemma():
    return families.model("Gemma", head_dim=16)


def template_of(model, path):
    """Mixtral has its queries and keys in pairs and its experts apart. Gemma's norms hold 1 + w."""
    is_gemma, config = model.config.model_type == "gemma", model.config
    arch = gguf.MODEL_ARCH.GEMMA if is_gemma else gguf.MODEL_ARCH.LLAMA
    names, tensors = gguf.get_tensor_name_map(arch, 2), {}
    for name, w in model.named_parameters():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("gate_up_proj"):
            halves = w.chunk(2, dim=1)
            tensors[f"{block}.ffn_gate_exps.weight"], tensors[f"{block}.ffn_up_exps.weight"] = (
                halves
            )
        elif name.endswith("experts.down_proj"):
            tensors[f"{block}.ffn_down_exps.weight"] = w
        else:
            if not is_gemma and ("q_proj" in name or "k_proj" in name):
                w = w.reshape(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64)
            tensors[names.get_name(name, (".weight",))] = w + (is_gemma and w.dim() == 1)
    writer = gguf.GGUFWriter(path, own := gguf.MODEL_ARCH_NAMES[arch])
    experts = {} if is_gemma else {"expert_count": 3, "expert_used_count": 2}
    for key, value in (KEYS | experts).items():
        writer.add_uint32(f"{own}.{key}", value)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for key, value in vocabulary_keys(families.tokenizer("gpt-2"), families.SIZE, []).items():
        writer.add_key_value(key, value, files._TYPES[type(value)])
    for name, w in sorted(tensors.items(), reverse=True):
        is_matrix = w.dim() > 1 and "gate_inp" not in name
        writer.add_tensor(name, (w.half() if is_matrix else w).detach().contiguous().numpy())
    for step in ("header_to_file", "kv_data_to_file", "tensors_to_file"):
        getattr(writer, f"write_{step}")()
    writer.close()
    return path


def export(model, reference, folder, template=None):
    template = template or template_of(reference, folder / "f16.gguf")
    tokenizer = families.tokenizer("gpt-2")
    return ptq.export_gguf(
        model, folder / "m.gguf", template, processor=tokenizer, reference=reference
    )


@needs_llama_cpp
@pytest.mark.parametrize("build", [mixtral, gemma])
def test_a_template_places_every_row(build, tmp_path):
    reference, (batch,) = build(), families.batches(1)
    model = families.quickly(copy.deepcopy(reference), "q4_0", "exclude=*.1.self_attn.o_proj")
    verdict = export(model, reference, tmp_path)
    assert verdict.ok and not verdict.skipped
    kinds = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert kinds["blk.1.attn_output.weight"] == "F16"
    assert kinds[f"blk.1.ffn_up{'_exps' * (build is mixtral)}.weight"] == "Q4_0"
    expected = models.output(model, batch)
    found = models.output(writing.load_file(model, tmp_path / "m.gguf"), batch)
    assert models.distance(found, expected) < 1e-5


def test_equal_layers_and_rows_each_get_their_own_codes(tmp_path):
    reference = gemma()
    first, second = reference.model.layers
    first.mlp.up_proj.weight.data[5:9] = 0
    second.load_state_dict(first.state_dict())
    recipe = ptq.Recipe.load("gguf-q4_0", ["quality=none", "mix=none"])
    model = ptq.quantize(copy.deepcopy(reference), families.batches(), recipe)
    export(model, reference, tmp_path)
    found = {t.name: t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    weights = [block.mlp.up_proj.weight for block in model.model.layers]
    assert not torch.equal(*weights)
    for index, weight in enumerate(weights):
        assert torch.equal(next(files.decoded(found[f"blk.{index}.ffn_up.weight"])), weight)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.layers.1.mlp.up_proj.weight", "not hold the values of model.layers.1.mlp.up_proj"),
        ("model.norm.weight", "not have the values of its output_norm"),
    ],
)
def test_one_changed_value_makes_it_another_models_template(name, reason, tmp_path):
    reference = gemma()
    other, model = copy.deepcopy(reference), families.quickly(copy.deepcopy(reference))
    other.get_parameter(name).data.view(-1)[-1] += 0.01
    with pytest.raises(ptq.PtqError, match=f"not a template of this model: .*{reason}"):
        export(model, reference, tmp_path, template_of(other, tmp_path / "f16.gguf"))
    with pytest.raises(ptq.PtqError, match="weights are not those that were quantized"):
        export(model, other, tmp_path, tmp_path / "f16.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_other_bad_templates_are_named(tmp_path):
    reference = gemma()
    model = families.quickly(copy.deepcopy(reference))
    export(model, reference, tmp_path)
    (tmp_path / "text.gguf").write_text("not a model")
    for name, reason in (("m", "one of the inputs"), ("text", "cannot read"), ("no", "not a file")):
        with pytest.raises(ptq.PtqError, match=reason):
            export(model, reference, tmp_path, tmp_path / f"{name}.gguf")
    with pytest.raises(ptq.PtqError, match="is quantized"):
        ptq.export_gguf(model, tmp_path / "n.gguf", tmp_path / "m.gguf", reference=reference)
    with pytest.raises(ptq.PtqError, match="Pass it as `reference`"):
        ptq.export_gguf(model, tmp_path / "n.gguf", tmp_path / "f16.gguf")
    model.model.norm.weight.data *= 2  # as a fold would
    with pytest.raises(ptq.PtqError, match=r"model\.norm\.weight are not the float model's"):
        export(model, reference, tmp_path)


@pytest.mark.parametrize("change", ["order", "freq_base", "scaling.factor"])
def test_the_same_values_in_another_model_are_refused(change, tmp_path):
    reference = gemma()
    other = copy.deepcopy(reference)
    if change == "order":
        other.model.layers = other.model.layers[::-1]
    else:
        changes = (
            {"rope_theta": 5e5} if change == "freq_base" else {"rope_type": "yarn", "factor": 4}
        )
        reference.config.rope_parameters |= changes
    model = families.quickly(copy.deepcopy(reference))
    with pytest.raises(ptq.PtqError, match=f"not a template of this model: .*{change}"):
        export(model, reference, tmp_path, template_of(other, tmp_path / "f16.gguf"))
