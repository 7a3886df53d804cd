"""Turning a name, a file or a dict into a validated, fully resolved `Recipe`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args

from pydantic import BaseModel, ValidationError

from ptq.errors import PtqError, nearest
from ptq.files import PathLike
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.recipe.patterns import matches
from ptq.recipe.quality import completed
from ptq.recipe.settings import LayerSettings, RecipeFile, RecipeKeys, merge
from ptq.recipe.yaml_text import MOST_CHARACTERS, Lines, parse_yaml
from ptq.text_files import open_text

RecipeLike = Union["Recipe", PathLike, Mapping[str, Any]]
MOST_PARENTS = 32


class Recipe(RecipeKeys):
    """A validated recipe with `extends` resolved. Keyword arguments are the keys of the YAML."""

    def __init__(self, /, **keys: Any) -> None:
        super().__init__(**_resolve(keys, "the recipe", {}, ()))
        base = stacked = self.settings_for([])
        for override in self.overrides:
            # An override may rely on an earlier one, so it is refused only if it conflicts both
            # alone and on top of the earlier ones. `settings_for` checks each real layer later.
            stacked = stacked.overridden(override)
            if stacked.conflict() and (conflict := base.overridden(override).conflict()):
                raise PtqError(f"the recipe's override {override.match!r}: {conflict}")
        if self.mix and self.weights.format not in GGML_TYPES:
            raise PtqError("the recipe: mix needs weights in one of ggml's types, such as q4_k")
        if self.quality:
            every = [base, *map(base.overridden, self.overrides)]
            vars(self)["quality"] = completed(self.quality, every)

    @classmethod
    def load(cls, source: RecipeLike, changes: Iterable[str] = ()) -> "Recipe":
        """Read a built-in name, a YAML file or a dict, then apply `KEY=VALUE` changes."""
        if isinstance(source, Recipe):
            keys = source.model_dump()
        elif isinstance(source, Mapping):
            keys = _resolve(source, "the recipe", {}, ())
        elif isinstance(source, str | os.PathLike):
            keys = _read(os.fspath(source), ())
        else:
            raise PtqError(f"a recipe is a name, a path or a dict, not {type(source).__name__}")
        for change in [changes] if isinstance(changes, str) else changes:
            keys = _changed(keys, change)
        return cls(**keys)

    def settings_for(self, names: Sequence[str]) -> LayerSettings:
        """One layer's settings with the overrides applied. `names` are all that layer's names."""
        settings = LayerSettings(**{key: getattr(self, key) for key in LayerSettings.model_fields})
        for override in self.overrides:
            if matches(override.match, names):
                settings = settings.overridden(override)
        if conflict := settings.conflict():
            raise PtqError(f"the recipe{f', for {names[0]}' if names else ''}: {conflict}")
        return settings.settled()


def builtin_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs"  # where a wheel has them
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def builtin_descriptions() -> dict[str, str]:
    """Each built-in recipe's opening comment."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in builtin_recipes().items()}
    return {name: text.splitlines()[0].removeprefix("# ") for name, text in texts.items()}


def json_schema() -> dict[str, Any]:
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return draft | RecipeFile.model_json_schema()


def recipe_files(name: str, children: tuple[Path, ...] = ()) -> list[Path]:
    """The file of a valid recipe, and those of the recipes that it extends."""
    files = (*children, _file_of(name, children))
    parent = _parsed(files[-1])[0].get("extends")
    return recipe_files(parent, files) if parent else list(files)


def _file_of(name: str, children: tuple[Path, ...]) -> Path:
    builtins = builtin_recipes()
    folder = children[-1].parent if children else ""
    path = builtins.get(name) or Path(folder, os.path.expanduser(name))
    path = path if os.path.isfile(path) else builtins.get(name.lower(), path)
    if not os.path.isfile(path):
        raise PtqError(
            f"the recipe {name!r}{f', which {children[-1]} extends,' if children else ''} is "
            f"neither a file nor built in ({', '.join(builtins)})"
        )
    return path


def _parsed(path: Path) -> tuple[Any, Lines]:
    with open_text(path) as file:
        return parse_yaml(file.read(MOST_CHARACTERS + 1), str(path))


def _read(name: str, children: tuple[Path, ...]) -> dict[str, Any]:
    """The resolved keys of a built-in recipe or a file.

    `children` is the chain of files whose `extends` led here, with the direct child last.
    """
    path = _file_of(name, children)
    if any(path.samefile(child) for child in children):
        raise PtqError(f"recipes extend each other in a circle, through {path}")
    if len(children) > MOST_PARENTS:
        raise PtqError(f"{children[0]} has more than {MOST_PARENTS} levels of extends")
    keys, lines = _parsed(path)
    if not isinstance(keys, dict):
        problem = "is empty" if keys is None else "does not hold keys and values"
        raise PtqError(f"{path} {problem}. The shortest recipe is `extends: fp8-mi300`.")
    return _resolve(keys, str(path), lines, (*children, path))


def _resolve(
    keys: Mapping[str, Any], origin: str, lines: Lines, files: tuple[Path, ...]
) -> dict[str, Any]:
    """Validate `keys`, and merge them over the recipe that they extend.

    `exclude` and `overrides` are appended to the parent's lists. Other values replace the parent's.
    """
    own = _validated(keys, origin, lines)
    extends = own.pop("extends", None)
    parent = {} if extends is None else _read(extends, files)
    added = {key: [*parent.get(key, ()), *own.get(key, ())] for key in ("exclude", "overrides")}
    return merge(parent, own) | added


def _changed(keys: dict[str, Any], change: str) -> dict[str, Any]:
    """The keys with one `--set KEY=VALUE` change applied."""
    origin = f"--set {change}"
    path, equals, text = (part.strip() for part in change.partition("="))
    if not (path and equals and text):
        raise PtqError(f"{origin}: expected KEY=VALUE, such as smoothing.alpha=0.8")
    if path == "extends":
        raise PtqError(f"{origin}: choose the recipe to start from with --recipe")
    # Only lists, mappings and quoted values are YAML, so that a bare *.proj needs no quotes.
    value: Any = parse_yaml(text, origin)[0] if text[0] in "[{'\"" else text
    for key in reversed(path.split(".")):
        value = {key: value}
    return merge(keys, _validated(value, origin, {}))


def _validated(keys: Mapping[str, Any], origin: str, lines: Lines) -> dict[str, Any]:
    """The keys that were given, converted to their types."""
    try:
        return RecipeFile.model_validate(dict(keys)).model_dump(exclude_unset=True)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        place = problem["loc"]
        line = lines.get(place) or lines.get(place[:-1])
        dotted = ".".join(map(str, place))
        if problem["type"] == "extra_forbidden":
            near = nearest(str(place[-1]).lower(), _keys_at(place[:-1]))[0]
            message = f"unknown key {dotted!r}. The nearest valid key is {near!r}."
        elif problem["type"] == "value_error":
            message = f"{dotted}: {problem['ctx']['error']}"
        else:
            expected = {
                "model_type": "expected keys and values",
                "tuple_type": "expected a list",
            }.get(problem["type"], problem["msg"].replace("Input should be", "expected"))
            message = f"{dotted}: {expected}; got {repr(problem['input'])[:80]}"
        raise PtqError(f"{origin}{f', line {line}' if line else ''}: {message}") from None


def _keys_at(place: tuple[str | int, ...]) -> list[str]:
    """The valid keys of the section at `place`, which is a pydantic error location."""
    section: Any = RecipeFile
    for key in place:
        is_record = isinstance(section, type) and issubclass(section, BaseModel)
        section = section.model_fields[key].annotation if is_record else get_args(section)[0]
        section = get_args(section)[0] if isinstance(section, UnionType) else section
    return list(section.model_fields)
