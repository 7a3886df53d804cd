"""What programs may rely on. docs/architecture.md says when a pinned name may go."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

import ptq
from ptq.calibrate.refine.budget import Tuning
from ptq.calibrate.refine.distillation import Finetuning
from ptq.commands import app
from ptq.equivalence.verdict import Compilation, Record, Skip, Verdict
from ptq.measure.estimates import Evaluation
from ptq.recipe import builtin_descriptions, json_schema

ROOT = Path(__file__).parents[1]
PINNED = (ROOT / "tests" / "fixtures" / "public-api.txt").read_text().splitlines()
RESULT_TYPES = (Verdict, Record, Skip, Compilation, Evaluation, Tuning, Finetuning)
RESULTS = {result.__name__ for result in RESULT_TYPES}
PAGES = [page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md"]
MANUAL = "\n".join(page.read_text() for page in (ROOT / "README.md", *PAGES))
WORDS_IN_CODE = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))))


def is_shown(line):
    """`--help` and the schema show every flag and recipe key. Other names need the manual."""
    kind, name = line.split(" ", 1)
    words = re.findall(r"[A-Za-z_]\w*", name.partition("=")[0])
    return kind in ("flag", "recipe") or set(words[kind == "json" :]) - RESULTS <= WORDS_IN_CODE


def assert_pinned(kind, lines):
    found = {f"{kind} {line}" for line in lines}
    pinned = {line for line in PINNED if line.startswith(f"{kind} ")}
    assert not pinned - found, "these were public, and are gone"
    assert not sorted(filter(is_shown, found - pinned)), "the manual shows these, so pin them"


def arguments(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, p in enumerate(parameters):
        place = f"{index}:" * (p.kind is p.POSITIONAL_OR_KEYWORD)
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({place}{p.name}{default})"


def python_names():
    for name in ptq.__all__:
        thing = getattr(ptq, name)
        if not inspect.isclass(thing):
            yield from arguments(name, thing)
            continue
        yield name
        own = [cls for cls in thing.__mro__ if cls.__module__.startswith("ptq.")]
        for key in {key for cls in own for key in vars(cls) if not key.startswith("_")}:
            member = getattr(thing, key)
            yield from arguments(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]
    for result in RESULT_TYPES:
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"{name} {spelling}" for p in command.params for spelling in p.opts)


def recipe_keys():
    schema = json_schema()

    def walk(node, path):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield from (f"{path}={value}" for value in node.get("enum", ()))
        for inner in (*node.get("anyOf", ()), *([node["items"]] if "items" in node else ())):
            yield from walk(inner, path)
        for key, inner in node.get("properties", {}).items():
            yield f"{path}.{key}".lstrip(".")
            if key != "overrides":  # they repeat the keys
                yield from walk(inner, f"{path}.{key}".lstrip("."))

    yield from walk(schema, "")
    yield from (f"extends={name}" for name in builtin_descriptions())


def fields(value, path):
    """A recipe's own keys are pinned above, and those of `shapes` are the model's."""
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(
        (".recipe", ".weights", ".inputs", ".shapes")
    ):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from fields(item, f"{path}.{key}")


def json_fields(cli, folders):
    model = ("--model", folders.llama)
    data = ("--data", folders.text, "--samples", 4, "--seq-len", 16)
    folding = ("--recipe", "fp8-vllm", "--set", "smoothing.alpha=0.5")
    for command in (
        ("calibrate", *model, *data, *folding, "--out", "q"),
        ("export", "q", "--format", "quant-params", "--out", "amd"),
        ("export", "q", "--shape", "input_ids=1,8", "--out", "m.onnx"),
        ("import", "amd", *model, "--out", "imported"),
        ("verify", "q"),
        ("eval", "q", *data),
        ("generate", "q", "--prompt", "kab lof", "--max-new-tokens", 2),
        ("tune", *model, *data, "--max-kl", 1, "--held-out", 6, "--out", "tuned"),
        ("finetune", "q", *data, "--train-steps", 1, "--out", "trained"),
        ("bench", "q", "--batch-size", 1, "--no-compile"),
        ("bench", "q", "--onnx", "m.onnx"),
        ("report", "q", *data),
        ("inspect", "q"),
        ("inspect", *model),
        ("inspect", *model, "--recipe", "int8-onnxruntime-fast"),
        ("recipes",),
        ("recipes", "int8"),
    ):
        result = cli(*command, "--json")
        assert result.code == 0, result.err
        yield from fields(result.json, command[0])


@pytest.mark.parametrize(
    ("kind", "lines"), [("python", python_names), ("flag", flags), ("recipe", recipe_keys)]
)
def test_names_are_pinned(kind, lines):
    assert_pinned(kind, lines())


def test_json_fields_are_pinned(cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_pinned("json", json_fields(cli, folders))


def test_no_module_hides_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(ptq.__path__)} & set(ptq.__all__)
