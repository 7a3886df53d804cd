"""The tracer's guards, as conditions on a file's axes.

A traced graph keeps only the branches that its example took. The tracer notes the sizes for which
those are the right branches, but PyTorch's ONNX exporter drops the notes.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ptq.execution.resizing import Axis
from ptq.export.onnx.interface import OPERATORS, Expression, Interface, Shape, as_text, words_in
from ptq.export.onnx.trace.axes import UNNAMED
from ptq.models.past import MASK_AXIS, PAST

_FROM_SYMPY = {kind: name for name, row in OPERATORS.items() for kind in row.sympy_classes}
_NO_REAL_SIZE = 2**62  # a slice to the end stops at the largest integer


def traced_interface(
    program: ExportedProgram, asked: Mapping[str, Shape], inputs: Mapping[str, Tensor]
) -> tuple[Interface, dict[str, str]]:
    """What the traced graph admits, and the word for each of the tracer's names for a size."""
    nodes = {node.name: node for node in program.graph.nodes}
    fakes = [nodes[str(name)].meta["val"] for name in program.graph_signature.user_inputs]
    # Not the tracer's live ranges: later passes narrow those for their own ends, as at an LSTM.
    ranges = program.range_constraints
    fixed = {symbol: own.lower for symbol, own in ranges.items() if own.is_singleton()}
    traced = {
        (name, axis): size.node
        for name, fake in zip(inputs, fakes, strict=True)
        for axis, size in enumerate(fake.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols - fixed.keys()
    }
    words = _words(traced, asked, inputs)
    shapes = {
        name: tuple(words.get((name, axis), size) for axis, size in enumerate(tensor.shape))
        for name, tensor in inputs.items()
    }
    example = {word: inputs[name].shape[axis] for (name, axis), word in words.items()}
    # Backwards, so that a symbol takes the word of the first axis that has it.
    symbols = {n.expr: words[axis] for axis, n in reversed(traced.items()) if n.expr.is_Symbol}
    conditions: list[Expression] = []
    if traced:
        # An encoder-decoder's first step is a graph of its own, so its past is never empty.
        past = {w for (name, axis), w in words.items() if name.startswith(PAST) and axis}
        past = set() if "encoder_hidden_states" in inputs else past
        shape_env = next(iter(traced.values())).shape_env
        known = fixed | _mask_as_a_sum(traced, inputs)
        conditions += _conditions(shape_env, ranges, symbols, past, known)
    for axis, node in traced.items():
        if symbols.get(node.expr) != words[axis]:  # the model ties it to other axes
            conditions.append(_derived(words[axis], node.expr, symbols, example))
    if (key := _first_key(inputs)) and MASK_AXIS in words:
        total = ["+", shapes[key][2], shapes["input_ids"][1]]
        conditions.append(["==", words[MASK_AXIS], total])
    order = list(example)
    unique = {as_text(condition): condition for condition in conditions}.values()
    ordered = sorted(unique, key=lambda condition: max(map(order.index, words_in(condition))))
    names = {str(node.expr): words[axis] for axis, node in reversed(traced.items())}
    return Interface(shapes, tuple(ordered), example), names


def _first_key(inputs: Mapping[str, Tensor]) -> str | None:
    """The input with the first layer's past keys, if the past is named as Optimum names it."""
    keys = (f"{PAST}.0.key", f"{PAST}.0.decoder.key")
    return next((key for key in keys if key in inputs), None)


def _mask_as_a_sum(traced: Mapping[Axis, Any], inputs: Mapping[str, Tensor]) -> dict[Any, Any]:
    """In a decoder with a past, most guards only say that its mask covers all the tokens."""
    if not (key := _first_key(inputs)) or MASK_AXIS not in traced:
        return {}
    parts = ((key, 2), ("input_ids", 1))
    total = sum(traced[a].expr if a in traced else inputs[a[0]].shape[a[1]] for a in parts)
    return {traced[MASK_AXIS].expr: total}


def _words(
    traced: Mapping[Axis, Any], asked: Mapping[str, Shape], inputs: Mapping[str, Tensor]
) -> dict[Axis, str]:
    """The final word of each axis that stayed dynamic. The user's own words come first."""
    labels = {axis: str(asked[axis[0]][axis[1]]) for axis in traced}
    by_label = {label: label for label in labels.values() if not label.startswith(UNNAMED)}
    by_size = {traced[a].expr: label for a, label in reversed(labels.items()) if label in by_label}
    for (name, axis), label in labels.items():
        if label not in by_label:
            usual = _usual_word(name, axis, inputs[name].dim())
            unused = f"{name}_{usual}" if usual in by_label.values() else usual
            by_label[label] = by_size.get(traced[name, axis].expr, unused)
        by_size.setdefault(traced[name, axis].expr, by_label[label])
    return {axis: by_label[label] for axis, label in labels.items()}


def _usual_word(name: str, axis: int, rank: int) -> str:
    if name.startswith(f"{PAST}.") and axis:
        return "past_sequence"
    usual = ("batch", "axis_1", "height", "width") if rank == 4 else ("batch", "sequence", "length")
    return usual[axis] if axis < len(usual) else f"axis_{axis}"


def _conditions(
    shape_env: Any, traced: Any, words: Mapping[Any, str], past: set[str], known: dict[Any, Any]
) -> Iterator[Expression]:
    """`traced` has the range of each of the tracer's symbols, and `words` its name. `known` has
    the symbols that follow from others.

    The tracer rules out sizes of 0 and 1 for many reasons that do not change the result, and
    sometimes without a note. So an axis goes down to 1, and a past to 0, unless the model needs
    more than 2. Verification then tries those sizes.
    """
    by_word = {word: symbol for symbol, word in words.items()}
    alike = {symbol: by_word[word] for symbol, word in words.items()}
    ranges = {symbol: traced[symbol] for symbol in by_word.values()}
    for symbol, twin in alike.items():
        ranges[twin] &= traced[symbol]
    deferred = (each for group in shape_env.deferred_runtime_asserts.values() for each in group)
    guards = [
        shape_env.replace(guard.expr).xreplace(known).xreplace(alike)
        for guard in (*shape_env.guards, *deferred)
    ]
    for symbol, limit in filter(None, map(_as_upper_limit, guards)):
        ranges[symbol] &= ValueRanges(0, limit)
    for symbol, own in ranges.items():
        least = int(own.lower) if own.lower > 2 else int(words[symbol] not in past)
        ranges[symbol] = ValueRanges(least, own.upper)
        yield [">=", words[symbol], least]
        if own.upper < _NO_REAL_SIZE:
            yield ["<=", words[symbol], int(own.upper)]
    for guard in dict.fromkeys(guards):
        # Other symbols stand for values inside the model, where PyTorch itself would fail.
        on_sizes = guard.free_symbols and guard.free_symbols <= words.keys()
        if on_sizes and not _is_redundant(guard, ranges):
            yield from _translated(guard, shape_env, words)


def _as_upper_limit(guard: Any) -> tuple[Any, Any] | None:
    """Slicing a table of 512 positions leaves `sequence == min(512, sequence)`."""
    if isinstance(guard, sympy.Eq):
        for symbol, other in (guard.args, guard.args[::-1]):
            if symbol.is_Symbol and type(other).__name__ == "Min" and other.args[1:] == (symbol,):
                return (symbol, other.args[0]) if other.args[0].is_Integer else None
    return None


def _is_redundant(guard: Any, ranges: Mapping[Any, Any]) -> bool:
    """Whether it holds all over the axes' ranges, or only keeps an axis from being 0 or 1."""
    if isinstance(guard, sympy.Or):
        return any(_is_redundant(part, ranges) for part in guard.args)
    if not isinstance(guard, sympy.Rel):
        return False
    if limit := _as_upper_limit(guard):
        return bool(ranges[limit[0]].upper <= limit[1])
    number, term = sorted(guard.args, key=lambda side: not side.is_Integer)
    if number.is_Integer and abs(number) >= _NO_REAL_SIZE:
        return not isinstance(guard, sympy.Eq)
    # The term may be a sum of axes, or a product such as the number of tokens in a batch.
    factors = (each for part in sympy.Add.make_args(term) for each in sympy.Mul.make_args(part))
    if number in (0, 1, 2) and all(factor.is_Symbol for factor in factors):
        ranges = {s: ValueRanges(min(max(2, r.lower), r.upper), r.upper) for s, r in ranges.items()}
    try:
        return bool(bound_sympy(guard, dict(ranges)).lower == sympy.true)
    except Exception:  # it cannot bound every operator
        return False


def _derived(word: str, size: Any, words: Mapping[Any, str], example: dict[str, int]) -> Expression:
    try:
        return ["==", word, _expression(size, words)]
    except KeyError:  # an operator that cannot be written down: admit only the traced sizes
        fixed = (word, *(words[symbol] for symbol in size.free_symbols & words.keys()))
        return reduce(lambda a, b: ["and", a, b], (["==", each, example[each]] for each in fixed))


def _translated(guard: Any, shape_env: Any, words: Mapping[Any, str]) -> list[Expression]:
    try:
        return [_expression(guard, words)]
    except KeyError:  # an operator that cannot be written down: admit only the traced sizes
        return [["==", words[s], int(shape_env.backed_var_to_val[s])] for s in guard.free_symbols]


def _expression(term: Any, words: Mapping[Any, str]) -> Expression:
    if term.is_Symbol:
        return words[term]
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    kind, operands = type(term).__name__, [_expression(each, words) for each in term.args]
    if kind in ("ToFloat", "Identity"):
        return operands[0]
    if kind == "OpaqueUnaryFn_sqrt":
        return ["**", *operands, 0.5]
    if len(operands) == 1:
        return [_FROM_SYMPY[kind], *operands]
    return reduce(lambda left, right: [_FROM_SYMPY[kind], left, right], operands)
