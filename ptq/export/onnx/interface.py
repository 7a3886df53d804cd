"""The inputs that an ONNX file admits: their shapes, and the conditions on their dynamic axes.

A condition is a tree in prefix form, such as ["<=", "sequence", 512]. The exporter stores the
conditions in the file's metadata, and also builds them into the graph, which fails without them.
"""

import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ptq.execution.batches import map_leaves

Shape = tuple[int | str, ...]
"""A number is a fixed axis and a word is a dynamic one. Axes with the same word are equal."""
Sizes = dict[str, int]
"""A size for each dynamic axis, by its word."""
Expression = Any
"""A number, an axis's word, or a list of an operator and its operands."""

UNLESS_EMPTY = "_unless_empty"
"""Ends the name of an axis that is fixed, but may have any size in an input with no elements."""

_METADATA_KEY = "ptq.admits"
_FARTHEST_STEP = 256


class Operator(NamedTuple):
    compute: Callable[..., Any]
    onnx_type: str
    """Empty if the graph builds it from other operators."""
    sympy_classes: tuple[str, ...]
    """The tracer's classes for it: those of sympy, and those that torch adds."""


OPERATORS = {
    "+": Operator(operator.add, "Add", ("Add",)),
    "*": Operator(operator.mul, "Mul", ("Mul",)),
    "/": Operator(operator.truediv, "Div", ("IntTrueDiv", "FloatTrueDiv")),
    "//": Operator(operator.floordiv, "", ("FloorDiv", "CleanDiv")),
    "%": Operator(operator.mod, "Mod", ("Mod", "PythonMod")),
    "**": Operator(math.pow, "Pow", ("Pow", "PowByNatural", "FloatPow")),
    "==": Operator(operator.eq, "Equal", ("Equality",)),
    "!=": Operator(operator.ne, "", ("Unequality",)),
    "<": Operator(operator.lt, "Less", ("StrictLessThan",)),
    "<=": Operator(operator.le, "LessOrEqual", ("LessThan",)),
    ">": Operator(operator.gt, "Greater", ("StrictGreaterThan",)),
    ">=": Operator(operator.ge, "GreaterOrEqual", ("GreaterThan",)),
    "and": Operator(operator.and_, "And", ("And",)),
    "or": Operator(operator.or_, "Or", ("Or",)),
    "not": Operator(operator.not_, "Not", ("Not",)),
    "min": Operator(min, "Min", ("Min",)),
    "max": Operator(max, "Max", ("Max",)),
    "floor": Operator(math.floor, "Floor", ("floor", "FloorToInt")),
    "ceil": Operator(math.ceil, "Ceil", ("ceiling", "CeilToInt")),
    "int": Operator(int, "", ("TruncToInt", "TruncToFloat")),
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


@dataclass(frozen=True)
class Interface:
    shapes: dict[str, Shape]
    conditions: tuple[Expression, ...]
    example: Sizes
    """Sizes that meet the conditions: those that the model was traced with."""

    def admits(self, sizes: Sizes) -> bool:
        return not self.broken_by(sizes)

    def broken_by(self, sizes: Sizes) -> list[Expression]:
        return [condition for condition in self.conditions if not _holds(condition, sizes)]

    def sizes_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        """The size that inputs of these shapes give each word, where it first appears."""
        sizes: Sizes = {}
        for name, own in self.shapes.items():
            for word, size in zip(own, shapes.get(name, ()), strict=False):
                if isinstance(word, str):
                    sizes.setdefault(word, size)
        return self.example | sizes

    def shapes_at(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(sizes[axis] if isinstance(axis, str) else axis for axis in shape)
            for name, shape in self.shapes.items()
        }

    @property
    def free_axes(self) -> list[str]:
        """The dynamic axes whose size does not follow from the others."""
        return [word for word in self.example if word not in self._derived]

    @property
    def _derived(self) -> dict[str, Expression]:
        rules = {c[1]: c[2] for c in self.conditions if c[0] == "==" and isinstance(c[1], str)}
        return {word: rule for word, rule in rules.items() if word not in words_in(rule)}

    def with_sizes(self, sizes: Sizes, changes: Sizes) -> Sizes:
        """Change some free axes, and let the axes that follow from them follow."""
        sizes = sizes | changes
        return sizes | {word: _value(rule, sizes) for word, rule in self._derived.items()}

    def nearest(self, wanted: Sizes) -> Sizes:
        """Admitted sizes, as close to `wanted` as moving one axis at a time can get."""
        wanted = {word: size for word, size in wanted.items() if word in self.free_axes}
        if self.admits(sizes := self.with_sizes(self.example, wanted)):
            return sizes
        sizes = self.example
        for word, size in wanted.items():
            candidates = (self.with_sizes(sizes, {word: n}) for n in _around(size, sizes[word]))
            sizes = next(filter(self.admits, candidates))
        return sizes

    def without(self, refused: Iterable[Sizes]) -> "Interface":
        """The interface that also refuses each of these combinations of sizes."""
        conditions = list(self.conditions)
        for sizes in refused:
            unequal = (["!=", word, size] for word, size in sizes.items())
            conditions.append(reduce(lambda a, b: ["or", a, b], unequal))
        return replace(self, conditions=tuple(conditions))

    def renamed(self, old: str, new: str) -> "Interface":
        """The interface with another word for one dynamic axis."""

        def rename(tree: Any) -> Any:
            return map_leaves(lambda word: new if word == old else word, tree, str)

        example = {rename(word): size for word, size in self.example.items()}
        return Interface(rename(self.shapes), rename(self.conditions), example)

    def in_words(self) -> list[str]:
        return [
            as_text(c) for c in self.conditions if c[::2] != [">=", 0] or not isinstance(c[1], str)
        ]

    def store_in(self, model: ir.Model) -> None:
        stored = {"conditions": self.conditions, "example": self.example}
        model.metadata_props[_METADATA_KEY] = json.dumps(stored)

    @classmethod
    def of_file(cls, path: Path) -> "Interface":
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        # Only the inputs are needed, and the rest is slow to convert.
        del proto.graph.node[:], proto.graph.value_info[:], proto.graph.output[:]
        return cls.of(ir.from_proto(proto))

    @classmethod
    def of(cls, model: ir.Model) -> "Interface":
        """A file that states no conditions claims every size from 2 up, as the tracer does."""
        shapes = {
            str(value.name): tuple(
                size if isinstance(size, int) else _axis(size.value or f"{value.name}[{axis}]")
                for axis, size in enumerate(value.shape or ())
            )
            for value in model.graph.inputs
            if not value.is_initializer()
        }
        words = [word for shape in shapes.values() for word in shape if isinstance(word, str)]
        stored = json.loads(model.metadata_props.get(_METADATA_KEY, "{}"))
        example = {word: stored.get("example", {}).get(word, 2) for word in words}
        conditions = stored.get("conditions", [[">=", word, 2] for word in example])
        known = (c for c in conditions if set(words_in(c)) <= example.keys())
        return cls(shapes, tuple(known), example)


def _axis(name: str) -> int | str:
    size = name.removesuffix(UNLESS_EMPTY)
    return int(size) if size != name and size.isdecimal() else name


def words_in(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, list):
        for operand in expression[1:]:
            yield from words_in(operand)


def as_text(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name.isalpha() and name not in ("and", "or"):
        return f"{name}({', '.join(map(as_text, operands))})"
    text = f" {name} ".join(as_text(each, nested=name not in COMPARISONS) for each in operands)
    return f"({text})" if nested else text


def _value(expression: Expression, sizes: Sizes) -> Any:
    if isinstance(expression, list):
        return OPERATORS[expression[0]].compute(*(_value(each, sizes) for each in expression[1:]))
    return sizes[expression] if isinstance(expression, str) else expression


def _holds(condition: Expression, sizes: Sizes) -> bool:
    try:
        return bool(_value(condition, sizes))
    except (ZeroDivisionError, ValueError):
        return False


def _around(wanted: int, known: int) -> Iterator[int]:
    """Sizes near `wanted`, then those on the way to `known`, and last `known` itself."""
    for step in range(_FARTHEST_STEP):
        yield from (size for size in (wanted + step, wanted - step) if size >= 0)
    yield from range(wanted, known, 1 if known > wanted else -1)
    yield known
