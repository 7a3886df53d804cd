"""Layer patterns: a name, a glob over the whole dotted name, or `re:` and a regular expression."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ptq.errors import PtqError, nearest


def valid_pattern(pattern: str) -> str:
    if not pattern:
        raise ValueError("a pattern cannot be empty")
    if pattern.startswith("re:"):
        try:
            re.compile(pattern[3:])
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from error
    return pattern


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether the pattern matches the whole of any of `names`."""
    if pattern.startswith("re:"):
        return any(re.fullmatch(pattern[3:], name) for name in names)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def require_match(key: str, pattern: str, names: list[str]) -> None:
    """Raise, suggesting similar names, if a pattern under the recipe's `key` matches no layer."""
    if matches(pattern, names):
        return
    plain = re.sub(r"^re:|[*\\^$]", "", pattern).strip(".")
    near = [name for name in names if plain in name][:3] or nearest(plain, names)
    raise PtqError(
        f"the recipe's {key} pattern {pattern!r} matches no layer. A pattern has to match the "
        f"whole dotted name. Near names: {', '.join(near)}"
    )
