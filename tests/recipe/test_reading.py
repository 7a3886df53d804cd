import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ptq import PtqError, Recipe
from ptq.recipe import json_schema
from ptq.recipe.reading import builtin_recipes

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return Recipe.load(tmp_path / "r.yaml")

    return from_text


@pytest.mark.parametrize(
    ("name", "format"), [("fp8-mi300", "e4m3fnuz"), ("fp8-h100", "e4m3fn"), ("int8", "int8")]
)
def test_built_in_recipes(name, format):
    recipe = Recipe.load(name)
    assert (recipe.weights.format, recipe.weights.granularity) == (format, "channel")
    assert (recipe.inputs.format, recipe.inputs.scaling) == (format, "static")
    assert not recipe.quantize_head


def test_extends_merges_mappings_replaces_include_and_adds_the_other_lists(tmp_path, read):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "root.yaml").write_text("extends: int8\ninputs: {margin: 2}")
    (tmp_path / "base" / "parent.yaml").write_text(
        "extends: root.yaml\ninclude: [a]\nexclude: [b]\n"
        "overrides: [{match: '*', smoothing: {alpha: 0.1}, weights: {range: mse}}]"
    )
    recipe = read(
        "extends: base/parent.yaml\ninputs: {power_of_two: yes}\ninclude: [c]\nexclude: [d]\n"
        "overrides: [{match: 're:x\\d', smoothing: {alpha: 0.2}}]"
    )
    assert (recipe.inputs.format, recipe.inputs.margin, recipe.inputs.power_of_two) == (
        "int8",
        2,
        True,
    )
    assert (recipe.include, recipe.exclude) == (("c",), ("b", "d"))
    later, earlier = recipe.settings_for(["x1"]), recipe.settings_for(["x12"])
    assert (later.smoothing.alpha, later.weights.range, later.weights.format) == (
        0.2,
        "mse",
        "int8",
    )
    assert earlier.smoothing.alpha == 0.1
    assert Recipe.load(recipe.model_dump(mode="json")).settings_for(["x1"]) == later


def test_set_changes_one_key():
    changes = ["smoothing.alpha=0.25", "exclude=*.proj", "include=[a, 're:b+']"]
    recipe = Recipe.load("int8", changes)
    assert (recipe.smoothing.alpha, recipe.exclude, recipe.include) == (
        0.25,
        ("*.proj",),
        ("a", "re:b+"),
    )
    assert recipe.weights == Recipe.load("int8").weights


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("smoothing.alfa=1", "nearest valid key is 'alpha'"),
        ("smoothing.alpha", "KEY=VALUE"),
        ("smoothing.alpha=1.5", "from 0 to 1"),
        ("smoothing.alpha=nan", "from 0 to 1"),
        ("weights.format=fp8", "e4m3fnuz"),
        ("weights.format.x=1", "weights.format"),
        ("inputs.granularity=token", "needs inputs.scaling: dynamic"),
        ("exclude=re:(", "not a valid regular expression"),
    ],
)
def test_a_bad_set_is_explained(change, message):
    with pytest.raises(PtqError, match=message):
        Recipe.load("int8", [change])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scalars_are_read_as_meant(read, encoding):
    text = "smoothing: {alpha: 1e-5}\r\ninclude: [0, no, 1.10]\r\nquantize_head: no\r\nexclude:\r\n"
    recipe = read(text, encoding)
    assert (recipe.smoothing.alpha, recipe.include) == (1e-5, ("0", "no", "1.10"))
    assert (recipe.quantize_head, recipe.exclude) == (False, ())
    assert read("smoothing: {alpha: no}").smoothing.alpha == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "extends: int8\nweights:\n  fromat: int8",
            r"line 3: unknown key 'weights.fromat'.*'format'",
        ),
        ("overrides:\n- macth: a", r"line 2: unknown key.*'match'"),
        ("overrides:\n- match: a\n  inputs: {scale: 1}", r"line 3.*'scaling'"),
        ("overrides:\n- match: a\n  inputs: {granularity: token}", "override 'a'.*dynamic"),
        ("include: [a]\n\ninclude: [b]", "line 3: 'include' is repeated from line 1"),
        ("exclude:\n- *.router", "line 2.*in quotes"),
        ("weights: int8", "line 1: weights: expected keys and values"),
        ("", "is empty"),
        ("extends: r.yaml", "in a circle"),
        ("extends: int3", "neither a file nor built in"),
        ("a: &a [*a]", "nesting"),
        ("[" * 5000, "nesting"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "values",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(PtqError, match=message):
        read(text)


def test_keyword_arguments_are_checked_like_a_file():
    assert Recipe(extends="int8").weights.format == "int8"
    with pytest.raises(PtqError, match="'smoothing'"):
        Recipe(smooth={})
    with pytest.raises(PtqError, match="from 0 to 1"):
        Recipe(smoothing={"alpha": True})


_WORDS = st.sampled_from([*Recipe.model_fields, "extends", "match", "alpha", "format", "int8"])
_VALUES = st.recursive(
    _WORDS | st.text(max_size=5) | st.floats() | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_WORDS | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(st.dictionaries(_WORDS, _VALUES, max_size=3))
def test_any_dict_gives_a_recipe_that_reloads_or_a_ptq_error(keys):
    try:
        recipe = Recipe.load(keys)
    except PtqError as error:
        assert "recipe" in str(error)
    else:
        assert Recipe.load(recipe.model_dump(mode="json")) == recipe


def test_the_stored_schema_is_current_and_judges_as_we_do():
    schema = json.loads((CONFIGS / "recipe.schema.json").read_text())
    assert schema == json_schema(), "run: ptq recipes --schema > configs/recipe.schema.json"
    for path in builtin_recipes().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    for bad in ({"wieghts": {}}, {"smoothing": {"alpha": 2}}, {"overrides": [{"inputs": {}}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bad, schema)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_recipe_pasted_from_a_page(read, encoding):
    text = "```yaml\n# réglages\nextends:\xa0int8\nsmoothing:\n\xa0\xa0alpha: 0.25\n```\n"
    assert read(text, encoding).smoothing.alpha == 0.25
    with pytest.raises(PtqError, match="line 5"):
        read(text.replace("alpha", "alfa"), encoding)


def test_a_choice_may_be_typed_in_any_case():
    def keys(name, format, granularity):
        inputs = {"format": format, "granularity": granularity, "scaling": "dynamic"}
        return {"extends": name, "inputs": inputs, "exclude": "Proj"}

    found = Recipe.load(keys("FP8-MI300", "E5M2FNUZ", "\uff34oken "))
    assert found == Recipe.load(keys("fp8-mi300", "e5m2fnuz", "token"))
    assert found.exclude == ("Proj",)


@pytest.mark.parametrize("name", ["fp8-vllm", "int4", "nvfp4"])
def test_nearest_rounding_takes_an_inherited_sequential_with_it(name):
    nearest = {"weights": {"rounding": "nearest"}}
    for recipe in (
        Recipe.load(name, ["weights.rounding=nearest"]),
        Recipe.load({"extends": name} | nearest),
        Recipe.load({"extends": name, "overrides": [{"match": "a"} | nearest]}),
    ):
        weights = recipe.settings_for(["a"]).weights
        assert (weights.rounding, weights.sequential) == ("nearest", False)
    with pytest.raises(PtqError, match="sequential needs"):
        Recipe.load({"extends": name, "weights": {"rounding": "nearest", "sequential": True}})
