"""`ptq recipes`: list the built-in recipes, or print one recipe or the JSON Schema."""

import json
from typing import Annotated

from typer import Argument, Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result, present


def text(result: Result) -> str:
    import yaml

    if "recipe" in result:
        return yaml.safe_dump(result["recipe"], sort_keys=False).rstrip()
    described = {recipe["name"]: recipe["description"] for recipe in result["recipes"]}
    groups = {f"--target {target['name']}": target for target in result["targets"]}
    listed = {name for target in groups.values() for name in target["recipes"]}
    groups["No target"] = {"recipes": [n for n in described if n not in listed], "chosen": {}}
    rows = []
    for title, group in groups.items():
        marks = {name: f"{bits} bits" for bits, name in group["chosen"].items()}
        rows += [[title, "", ""]]
        rows += [[f"  {n}", marks.get(n, ""), described[n]] for n in group["recipes"]]
    return f"{tables.table(rows)}\n\nA target chooses the recipe that is marked with its --bits."


def _targets() -> list[Result]:
    from ptq.targets import TARGETS
    from ptq.targets.choosing import DEFAULTS, recipe_in

    return [
        {
            "name": target.name,
            "recipes": target.recipes,
            "chosen": {bits: name for bits in DEFAULTS if (name := recipe_in(target, bits))},
        }
        for target in TARGETS.values()
    ]


def main(
    name: Annotated[str | None, Argument(help="A built-in recipe or a YAML file")] = None,
    changes: o.Changes = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema")] = False,
    as_json: o.Json = False,
) -> None:
    """List the built-in recipes by target, or print one with every key resolved."""
    from ptq.recipe import Recipe, builtin_descriptions, json_schema

    if schema:
        print(json.dumps(json_schema(), indent=2))
    elif name is None and not changes:
        listed = [{"name": n, "description": d} for n, d in builtin_descriptions().items()]
        present(lambda: {"recipes": listed, "targets": _targets()}, text, as_json)
    else:
        resolved = Recipe.load(name or o.DEFAULT_RECIPE, changes or ())
        present(lambda: {"recipe": resolved.model_dump(mode="json")}, text, as_json)
