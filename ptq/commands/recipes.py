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
    return tables.table([[recipe["name"], recipe["description"]] for recipe in result["recipes"]])


def main(
    name: Annotated[str | None, Argument(help="A built-in recipe or a YAML file")] = None,
    changes: o.Changes = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema")] = False,
    as_json: o.Json = False,
) -> None:
    """List the built-in recipes, or print one with every key resolved."""
    from ptq.recipe import Recipe, builtin_descriptions, json_schema

    if schema:
        print(json.dumps(json_schema(), indent=2))
    elif name is None and not changes:
        listed = [{"name": n, "description": d} for n, d in builtin_descriptions().items()]
        present(lambda: {"recipes": listed}, text, as_json)
    else:
        resolved = Recipe.load(name or o.DEFAULT_RECIPE, changes or ())
        present(lambda: {"recipe": resolved.model_dump(mode="json")}, text, as_json)
