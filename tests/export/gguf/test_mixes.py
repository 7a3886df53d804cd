"""Which layers get which type, and the commands from a float folder to a file."""

import copy
import subprocess

import gguf
import pytest
import torch
import transformers as hf

import ptq
from ptq.calibrate.observe import statistics
from ptq.calibrate.refine.mixing import Unit, allotted
from ptq.errors import PtqWarning
from ptq.layers import quant_layers
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.targets.llama_cpp import type_in_mix
from tests import models
from tests.export.gguf import families
from tests.export.gguf.families import needs_llama_cpp

QUICK = ["quality=none", "weights.rounding=nearest"]


def types_of(model):
    return {name: layer.record.weights.format for name, layer in quant_layers(model).items()}


def test_bytes_go_where_they_remove_most():
    kind = GGML_TYPES["q4_k"]
    dull, keen, narrow = (
        Unit(("a",), 256, 800, 1),
        Unit(("b",), 256, 800, 99),
        Unit(("c",), 32, 800, 9),
    )
    start = {dull: kind, keen: kind, narrow: GGML_TYPES["q4_0"]}
    names = lambda room: [each.name for each in allotted(start, room).values()]  # noqa: E731
    assert names(0) == ["q4_k", "q4_k", "q4_0"]
    assert names(100) == ["q4_k", "q5_k", "q4_0"]
    assert names(310) == ["q4_k", "q6_k", "q5_0"]
    assert names(10**6) == ["q8_0"] * 3


@needs_llama_cpp
@pytest.mark.parametrize(("family", "per_key"), [("Llama", 4), ("GPT2", 1)])
def test_the_size_of_each_mix_is_that_of_llama_quantize(family, per_key, tmp_path):
    keys = {"hidden_size": 256, "num_hidden_layers": 8}
    keys |= {"intermediate_size": 32, "num_key_value_heads": 1} if per_key > 1 else {"n_inner": 32}
    model = families.quickly(families.model(family, **keys), "q8_0", "weights.range=max")
    ptq.export_gguf(model, tmp_path / "m.gguf", processor=families.tokenizer("gpt-2"))
    for mix in ("q2_k", "q3_k_m", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m"):
        command = ["llama-quantize", "--allow-requantize", "m.gguf", "theirs.gguf", mix, "1"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        tensors = gguf.GGUFReader(tmp_path / "theirs.gguf").tensors
        is_layer = lambda t: t.tensor_type.name != "F32"  # noqa: E731
        theirs = sum(t.n_bytes for t in tensors if is_layer(t))
        ours = 0
        for name, layer in quant_layers(model).items():
            kind = type_in_mix(mix, name, name == "lm_head", 8, per_key).for_width(
                layer.in_features
            )
            ours += kind.bits_per_weight * layer.in_features * layer.out_features / 8
        if family == "Llama":  # its embedding is not tied
            ours += GGML_TYPES[mix.removesuffix("_m")].bits_per_weight * families.SIZE * 256 / 8
        assert 0.998 * theirs < ours <= theirs, mix


def test_a_mix_favours_the_layer_that_matters_and_its_recipe_reproduces_it():
    reference, batches = families.model(num_hidden_layers=3), families.batches()
    for block in reference.model.layers[::2]:  # these two hardly affect the output
        for layer in (block.mlp.down_proj, block.self_attn.o_proj):
            layer.weight.data /= 100
    model = ptq.quantize(copy.deepcopy(reference), batches, ptq.Recipe.load("gguf-q4_0", QUICK))
    larger = {name for name, kind in types_of(model).items() if kind != "q4_0"}
    assert "model.layers.1.self_attn.v_proj" in larger
    assert all(".1." in name for name in larger if "mlp" in name)  # small ones take what is left
    again = ptq.quantize(reference, batches, ptq.layers.records.record_of(model).recipe)
    assert torch.equal(*(models.output(each, batches[0]) for each in (model, again)))


def test_a_narrow_row_gets_another_type_or_none_and_that_is_said():
    with pytest.warns(PtqWarning) as caught:
        model = families.quickly(families.model(intermediate_size=48), "q4_k")
    said = " ".join(str(each.message) for each in caught)
    assert "rows of 64 get q5_0" in said and "down_proj stays in float" in said
    assert set(types_of(model).values()) == {"q5_0"}
    assert model.model.embed_tokens.record.weights.format == "q5_0"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("weights.group_size=64", "own groups and scales, so weights takes no group_size"),
        ("embeddings.group_size=32", None),
        ("weights.format=int8", "mix needs weights in one of ggml's types"),
        ("inputs.format=q8_0", "inputs.format"),
    ],
)
def test_keys_that_the_types_settle_are_refused(change, reason):
    with pytest.raises(ptq.PtqError, match=reason or "leave out group_size"):
        ptq.Recipe.load("gguf-q4_k_m", [change])


def test_a_tied_table_is_solved_for_the_head_and_stays_good_as_an_embedding(monkeypatch):
    reference, batches = families.model(tie_word_embeddings=True), families.batches(4)
    reference.model.norm.weight.data *= torch.logspace(-2, 1, 64)  # the head ignores some columns
    hidden = reference.model(**families.batches(1)[0]).last_hidden_state.detach()
    exact, errors = reference.lm_head.weight.detach(), []
    for rounding in ("weights={rounding: nearest, range: mse}", *["weights.rounding=gptq"] * 2):
        if len(errors) == 2:  # as a head alone
            monkeypatch.setattr(statistics, "_TABLE_POWER", 0)
        changes = ["quality=none", "mix=none", "include=[lm_head, '*embed*']", rounding]
        recipe = ptq.Recipe.load("gguf-q4_0", changes)
        table = ptq.quantize(copy.deepcopy(reference), batches, recipe).model.embed_tokens.weight
        errors.append([(hidden @ (table - exact).T).norm(), (table - exact).norm()])
    (head_before, rows_before), (head, rows), (_, rows_alone) = errors
    assert head < 0.9 * head_before
    assert rows < 2 * rows_before and rows < 0.9 * rows_alone


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("gguf")
    keys = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
    families.saved(families.model(**keys), root / "float")
    (root / "text.txt").write_text("\n".join(models.sentences(120)))
    return "--model", root / "float", "--data", root / "text.txt", "--samples", 4, "--seq-len", 32


def test_from_a_folder_to_a_file_and_back(cli, source, tmp_path):
    folder, file = tmp_path / "q", tmp_path / "m.gguf"
    options = "--target", "llama.cpp", "--bits", 4, "--own-samples", 0
    made = cli("calibrate", *source, *options, "--out", folder, "--json")
    assert made.json["recipe_name"] == "gguf-q4_k_m" and made.json["next"].endswith("q.gguf")
    assert len(made.json["types"]) > 1 and made.json["weights_share"] == 1
    assert "template" not in made.err
    assert cli("export", folder, "--out", file).code == 0
    assert cli("verify", folder, "--exported", file).code == 0
    scores = [
        cli("eval", folder, *source[2:], "--json", *more).json["kl"]
        for more in ((), ("--exported", file))
    ]
    assert scores[1] == pytest.approx(scores[0], rel=1e-3)
    ask = "generate", folder, "--prompt", "The ferry", "--max-new-tokens", 4, "--json"
    assert cli(*ask, "--exported", file).json["quantized"] == cli(*ask).json["quantized"]

    streamed = tmp_path / "streamed"
    assert cli("calibrate", *source, *options, "--low-memory", "--out", streamed).code == 0
    assert cli("export", streamed, "--low-memory", "--out", tmp_path / "s.gguf").code == 0
    assert (tmp_path / "s.gguf").read_bytes() == file.read_bytes()

    damaged = gguf.GGUFReader(file, "r+")
    next(t for t in damaged.tensors if t.name == "blk.1.ffn_up.weight").data[3, 20] ^= 1
    field = damaged.fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] = 5e5
    damaged.data.flush()
    failed = cli("verify", folder, "--exported", file)
    assert failed.code == 1
    assert "blk.1.ffn_up.weight" in failed.out and "llama.rope.freq_base" in failed.out
    assert "--overwrite" in cli("export", folder, "--out", file).err


@pytest.mark.parametrize(("size", "kind"), [(520_000, "q3_k"), (880_000, "q6_k"), (300_000, None)])
def test_tune_fills_a_files_size(cli, source, size, kind, tmp_path):
    options = "--target", "llama.cpp", "--own-samples", 0, "--held-out", 2, "--set", QUICK[1]
    tuned = cli("tune", *source, *options, "--max-size", size, "--out", tmp_path / "q", "--json")
    assert tuned.code == (kind is None)
    if kind is None:
        assert list(tuned.json["types"]) == ["q2_k"]
    else:
        assert kind in tuned.json["types"]
        assert cli("export", tmp_path / "q", "--out", tmp_path / "m.gguf").code == 0
        assert 0.96 * size < (tmp_path / "m.gguf").stat().st_size <= size


def test_such_a_model_is_fine_tuned_and_reported_on(tmp_path):
    reference = families.model(num_hidden_layers=1)
    batches = [{"input_ids": torch.randint(3, 12, (4, 32))} for _ in range(3)]  # much to learn
    model = families.quickly(copy.deepcopy(reference), "q4_1", "block_tuning_steps=2")
    before = ptq.evaluate(model, reference, batches).kl
    ptq.finetune(model, reference, batches, steps=2)
    assert ptq.evaluate(model, reference, batches).kl < 0.9 * before
    assert ptq.verify(model, batches[:1]).ok
    ptq.write_report(model, tmp_path / "r.html")
    assert "q4_1" in (tmp_path / "r.html").read_text()


def test_a_size_counts_what_the_file_widens_and_keeps_a_chosen_format(tmp_path):
    folder = families.saved(
        families.model("GPT2", max_position_embeddings=1024), tmp_path / "float"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    pin = "overrides=[{match: '*.c_fc', weights: {format: q4_0}}]"
    recipe = ptq.Recipe.load("gguf-q4_0", [QUICK[1], pin])
    assert ptq.tune(model, families.batches(4), recipe, max_size=390_000).ok
    ptq.export_gguf(model, tmp_path / "m.gguf")
    assert 370_000 < (tmp_path / "m.gguf").stat().st_size <= 390_000
    kinds = types_of(model)
    assert {kind for name, kind in kinds.items() if "c_fc" in name} == {"q4_0"} != {*kinds.values()}
