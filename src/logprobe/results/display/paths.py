"""Pages are passed on, and an absolute path tells of its machine and its user. So they show only a path's end."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache

import pandas as pd

_ROOT = r"(?:[A-Za-z]:[/\\]|\\\\|/)"
_FILE_COLUMN = re.compile(r"(lp_|input_)*(file|model)")  # as when several files are read, and in an API's replies


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name that is an absolute path to the fewest of its last parts that tell it from the other names."""
    distinct = dict.fromkeys(names)
    left = {name: tuple(re.findall(r"[^/\\]+", name)) for name in distinct if re.match(_ROOT, name)}
    plain = distinct.keys() - left.keys()
    uses = Counter(plain)
    short = {}
    n_parts = 1
    while left:
        ends = {name: "/".join(parts[-n_parts:]) for name, parts in left.items()}
        counts = Counter(end for end, _ in {(ends[name], parts) for name, parts in left.items()})
        for name, end in ends.items():
            if (counts[end] > 1 or end in plain) and n_parts < len(left[name]):
                continue
            uses[end] += 1  # two spellings of one path get numbers
            short[name] = end if uses[end] == 1 else f"{end} #{uses[end]}"
            del left[name]
        n_parts += 1
    return short


def without_paths(sentence: str, short: dict[str, str] | None = None) -> str:
    """Cut every absolute path in a sentence of ours to its last part, or to its name in `short`, from `short_names`."""
    if known := sorted((name for name in short or () if name in sentence), key=len, reverse=True):
        sentence = re.sub("|".join(map(re.escape, known)), lambda found: (short or {})[found[0]], sentence)
    return _folders(*_own_folders()).sub("", sentence)


def short_name(name: str) -> str:
    """Return a model's or a file's name, or its last part if it is an absolute path."""
    return without_paths(name, short_names([name]))


def with_short_files(table: pd.DataFrame, media: Collection[object] = ()) -> pd.DataFrame:
    """Return the table with short names in its columns of input files and models, and in those of `media`.

    A column of media is left out unless it holds only names, since a data set's cell may have a path or a whole file.
    """
    named = {str(name) for name in media}.intersection(table.columns)
    table = table.drop(columns=[name for name in named if pd.api.types.infer_dtype(table[name]) != "string"])
    short = file_names(table, named)
    columns = _file_columns(table, named) if short else []
    return table.assign(**{name: table[name].map(lambda cell: _renamed(cell, short)) for name in columns})


def file_names(table: pd.DataFrame, media: Collection[str] = ()) -> dict[str, str]:
    """Return the `short_names` of the table's input files."""
    return short_names(cell for name in _file_columns(table, media) for cell in table[name] if isinstance(cell, str))


def _file_columns(table: pd.DataFrame, media: Collection[str]) -> list[str]:
    return [name for name in table.columns if isinstance(name, str) and (name in media or _FILE_COLUMN.fullmatch(name))]


def _renamed(cell: object, short: dict[str, str]) -> object:
    return short.get(cell, cell) if isinstance(cell, str) else cell


def _own_folders() -> list[str]:
    """Return the folders that paths mostly begin with. In a sentence, only these are known to go on after a space."""
    folders = [os.path.expanduser("~")]
    with suppress(OSError):
        folders.insert(0, os.getcwd())
    return [folder for folder in folders if " " in folder]


@cache
def _folders(*known: str) -> re.Pattern[str]:
    """Match an absolute path up to its last part."""
    start = "|".join([*(rf"{re.escape(folder)}[/\\]" for folder in known), rf"{_ROOT}[^\s/\\]+[/\\]"])
    return re.compile(rf"""(?<![^\s(\["'=])(?:{start})(?:[^\s/\\]+[/\\])*(?=[^\s/\\])""")
