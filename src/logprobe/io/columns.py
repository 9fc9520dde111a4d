"""The names of columns, finding the one that a user means, and looking inside its cells."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.io import limits

Names = str | Sequence[str] | None
_SURROGATE = re.compile("[\ud800-\udfff]")
_USUAL_NAMES = re.compile(r"(text|sentence|word|token|content|stimulus|document|prompt|message)s?")


def as_names(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str | int) else list(names)


def fold_name(name: object) -> str:
    """Remove the differences between names that people don't mean: case, and spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def is_text_column_name(name: object) -> bool:
    return _USUAL_NAMES.fullmatch(fold_name(name)) is not None


def find_column(columns: Iterable[Any], name: object, source: str) -> Any:
    """Return the column that a name means. `source` names the table in a message."""
    columns = list(columns)
    found = [column for column in columns if column == name] or [c for c in columns if fold_name(c) == fold_name(name)]
    if len(found) > 1:
        wording = "{file} has several columns called {name!r}: {columns}. Rename one."
        raise LogprobeError(wording, kind="ambiguous column", file=source, name=name, columns=listed(found))
    if not found:
        close = get_close_matches(str(name), list(map(str, columns)), 1)
        raise LogprobeError(
            "{file} has no column {name!r}. Its columns are {columns}." + " Did you mean {close[0]!r}?" * bool(close),
            kind="no such column",
            file=source,
            name=name,
            columns=listed(columns),
            close=close,
        )
    return found[0]


def find_field(columns: Iterable[Any], name: object, source: str, must_exist: bool = True) -> tuple[Any, ...]:
    """Return a column, and the keys of any field inside it.

    page.text is ("page", "text"), unless a column is so called. A column that need not exist may give ().
    """
    columns = list(columns)
    known = set(map(fold_name, columns))
    parts = str(name).split(".")
    for end in range(len(parts) - 1, 0, -1):
        column = ".".join(parts[:end])
        if fold_name(column) in known and fold_name(name) not in known:
            return find_column(columns, column, source), *parts[end:]
    return (find_column(columns, name, source),) if must_exist or fold_name(name) in known else ()


def columns_not_distinct(source: str) -> LogprobeError:
    wording = "The columns of {file} need one distinct name each. Rename them."
    return LogprobeError(wording, kind="ambiguous column", file=source)


def field_at(value: Any, keys: Iterable[str]) -> Any:
    """Return what nested objects and lists hold under those keys and numbers, or None.

    A key of the objects in a list gives the list of their values.
    """
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | np.ndarray) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, list | np.ndarray) and any(isinstance(each, Mapping) and key in each for each in value):
            value = [field_at(each, [key]) for each in value]
        else:
            return None
    return value


def listed(names: Iterable[Any]) -> str:
    """Quote names for a message, with commas between them."""
    shown = [repr(name)[:60] for name in names]
    if len(shown) > 40:
        return f"{', '.join(shown[:40])} and {len(shown) - 40:,} more"
    return ", ".join(shown)


def free_name(name: str, taken: Any) -> str:
    """Return the name for a column of ours among the user's, which are never overwritten."""
    return free_name(f"lp_{name}", taken) if name in taken else name


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def find_surrogate(value: Any, depth: int = 0) -> str | None:
    """Return the first half of a surrogate pair in a cell, which may be nested, or None."""
    if isinstance(value, str):
        found = _SURROGATE.search(value)
        return found[0] if found else None
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    is_nested = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU")
    if not is_nested or depth > limits.MAX_DEPTH:
        return None
    return next(filter(None, (find_surrogate(item, depth + 1) for item in value)), None)
