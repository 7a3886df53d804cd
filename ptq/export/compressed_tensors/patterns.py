"""Patterns that find a layer under the names that servers give it.

A server puts its own prefix before a list of blocks, as in `language_model.model.layers`, and fuses
some layers under a new name. vLLM translates the exact names of a config, but not those of its
rotations, and SGLang does so for few models.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ptq.targets import vllm

_IN_A_BLOCK = re.compile(r"((?:[^.]+\.)*?)(\w+)\.(\d+)\.(.+)")  # prefix, list, index, the rest
# The parts of a prefix that servers add, drop and reorder: at its start, and further in. In vLLM's
# Whisper, a name starts with a bare dot.
_WRAPPERS = r"((model|language_model)?\.)*"
_WRAPPERS_IN_TOWER = r"((model|vision_model)\.)*"


class Patterns:
    def __init__(self, every_name: Iterable[str]) -> None:
        """`every_name` has all that a pattern may be asked for, or must not match by accident."""
        self._owners = defaultdict[tuple[str, str], set[tuple[str, ...]]](set)
        for owner, blocks, _, rest in _places(every_name):
            self._owners[blocks, rest].add(owner)

    def of(self, names: Iterable[str], inside: bool = False) -> list[str]:
        """Patterns for these modules alone or, with `inside`, for all that they hold."""
        indices = defaultdict[tuple[str, str], dict[str, None]](dict)
        for owner, blocks, index, rest in _places(names):
            # A tower or a draft head may have blocks just like the language model's.
            is_unique = blocks and len(self._owners[blocks, rest]) == 1
            words = "".join(rf"{re.escape(word)}\.{_WRAPPERS_IN_TOWER}" for word in owner)
            start = r"(.*\.)?" if is_unique else _WRAPPERS + words
            indices[start + blocks, rest][index] = None
        # With the last dot, a pattern is translated by those of vLLM's rules that end in one.
        end = r"\..*" if inside else r"\.?$"
        return [
            "re:" + start + rf"\.({'|'.join(own)})\." * ("" not in own) + re.escape(rest) + end
            for (start, rest), own in indices.items()
        ]


def _places(names: Iterable[str]) -> Iterator[tuple[tuple[str, ...], str, str, str]]:
    """Split each name, and those that servers have for it. Outside blocks there is no index."""
    for name in names:
        for each in (name, *vllm.other_names(name)):
            found = _IN_A_BLOCK.fullmatch(each)
            prefix, _, last = each.rpartition(".")
            prefix, blocks, index, rest = found.groups() if found else (prefix, "", "", last)
            own = re.sub(f"^{_WRAPPERS}", "", f"{prefix.removesuffix('.')}.")
            owner = tuple(word[1] for word in re.finditer(rf"([^.]+)\.{_WRAPPERS_IN_TOWER}", own))
            yield owner, blocks, index, rest
