"""From paths, globs, folders and data frames to one table."""

import glob
import os
import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.errors import LogprobeError, first_line
from logprobe.files.columns import find_column, folded, free_name
from logprobe.text.files.decoding import decode
from logprobe.text.files.delimited import read_delimited
from logprobe.text.files.header import filled
from logprobe.text.files.names import DELIMITER_OF, JSON_SUFFIXES, as_text, natural_order, suffix_of
from logprobe.text.files.plain import split_text
from logprobe.text.files.records import read_json
from logprobe.text.files.stream import PARQUET, ZIP, read_bytes
from logprobe.text.files.table import Reading, Table, column_of, numbered, renumbered
from logprobe.text.files.workbook import read_workbook

_TABLES = {*JSON_SUFFIXES, *DELIMITER_OF, ".parquet", ".xlsx", ".xlsm"}


@dataclass(frozen=True)
class Typed:
    """Texts given on the command line."""

    texts: list[str]


def read_table(source: object, reading: Reading) -> Table:
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if sources and isinstance(sources[0], dict):
        sources = [pd.DataFrame(sources)]
    tables: list[Table] = []
    paths: list[str] = []
    for each in sources:
        if isinstance(each, str | os.PathLike):
            found = paths_of(os.fspath(each), reading)
            tables += [_read_file(path, reading) for path in found]
            paths += [path for path in found if path != "-"]
        else:
            tables.append(_plain(each.texts, "-t") if isinstance(each, Typed) else _from_frame(each))
    if not tables:
        raise LogprobeError("There is nothing to read. Give a path or a data frame.")
    return replace(tables[0] if len(tables) == 1 else _stacked(tables, reading), paths=tuple(paths))


def paths_of(pattern: str, reading: Reading) -> list[str]:
    path = Path(os.path.expanduser(pattern))
    if pattern == "-" or (os.path.exists(path) and not path.is_dir()):
        return [pattern if pattern == "-" else str(path)]
    if os.path.isdir(path):
        found = [
            p for p in glob.glob(f"{glob.escape(str(path))}/**", recursive=True) if suffix_of(p) in {*_TABLES, ".txt"}
        ]
        # A folder of tables often has a README.txt or a licence beside them.
        found = [p for p in found if (reading.named or reading.as_table) and suffix_of(p) in _TABLES] or found
    else:
        found = glob.glob(str(path), recursive=True)
    files = [file for file in found if os.path.isfile(file) and not Path(file).name.startswith("~$")]  # Excel's locks
    if not files:
        raise LogprobeError(
            f"The folder {pattern} has no text or table files. Name the files, or use a pattern such as '*.tok'."
            if os.path.isdir(path)
            else f"There is no file {pattern[:200]!r}. Check the path, or to score it as a text, use -t."
        )
    return sorted(files, key=natural_order)


def _read_file(path: str, reading: Reading) -> Table:
    name, suffix = "standard input" if path == "-" else as_text(path), suffix_of(path)
    data = read_bytes(path, name)
    if suffix == ".xls":
        raise LogprobeError(f"{name} is in Excel's old format. Save it as .xlsx.")
    is_workbook = suffix in (".xlsx", ".xlsm") or data.startswith(ZIP)
    is_parquet = suffix == ".parquet" or (data.startswith(PARQUET) and data.endswith(PARQUET))
    as_asked = reading.as_table or reading.named or reading.delimiter or reading.header_row is not None
    if reading.sheet is not None and not is_workbook:
        raise LogprobeError(f"{name} is not a workbook, so it has no sheets. Leave --sheet out.")
    if not (is_workbook or is_parquet or suffix in _TABLES or as_asked):
        return _plain(split_text(decode(data, name, reading.encoding), reading.split), name)
    if reading.split is not None:
        raise LogprobeError(f"{name} is read as a table, which has a text in each row. Leave --split out.")
    if is_workbook:
        return read_workbook(data, name, reading)
    if is_parquet:
        try:
            return _from_frame(pq.read_table(pa.BufferReader(data)), name)
        except (pa.ArrowException, OSError) as error:
            raise LogprobeError(
                f"Can't read {name} as Parquet ({first_line(error)}). Check that it is whole."
            ) from error
    text = decode(data, name, reading.encoding)
    if suffix in JSON_SUFFIXES or (suffix not in DELIMITER_OF and re.match(r'\s*(\{\s*"|\[\s*[{"\[])', text)):
        return read_json(text, name, reading)
    return read_delimited(text, name, DELIMITER_OF.get(suffix, "\t"), reading)


def _plain(texts: list[str], name: str) -> Table:
    frame = pd.DataFrame({"text": column_of(texts, name)})
    return Table(name, frame, numbered("text", range(1, len(texts) + 1), name), plain=True)


def _from_frame(source: Any, name: str = "the table") -> Table:
    """pandas, polars, Arrow and Hugging Face datasets, without importing those that the user doesn't use."""
    if hasattr(source, "with_format") and hasattr(source, "__len__") and not isinstance(source, dict):
        source = source.with_format("arrow")[:]  # this honours the dataset's selection and shuffling
    elif hasattr(source, "to_arrow"):
        source = source.to_arrow()
    if isinstance(source, pa.Table):
        source = renumbered(source.to_pandas(integer_object_nulls=True))
    elif isinstance(source, pd.Series):
        source = source.to_frame(source.name or "text")
    if not isinstance(source, pd.DataFrame):
        raise LogprobeError(
            f"Can't read a {type(source).__name__}. Give a path, a pandas or polars frame, or one split of a dataset."
        )
    if source.columns.has_duplicates or source.columns.nlevels > 1:
        raise LogprobeError(f"The columns of {name} need one distinct name each. Rename them.")
    kept = np.ones(len(source), bool)
    if source.shape[1] > 1:  # with one column, an empty row is an empty text
        empty = np.arange(len(source))
        for _, column in source.items():
            cells = column.iloc[empty]
            empty = empty[cells.isna().to_numpy() | np.array([not filled([cell]) for cell in cells.tolist()], bool)]
        kept[empty] = False
    return Table(name, source[kept].copy(), numbered("row", (np.flatnonzero(kept) + 1).tolist(), name))


def _stacked(tables: list[Table], reading: Reading) -> Table:
    """One below the other, with a first column that names each row's file."""
    if len({table.plain for table in tables}) > 1:
        plain, other = (next(table.name for table in tables if table.plain == flag) for flag in (True, False))
        raise LogprobeError(f"{plain} is plain text and {other} is a table. Read one kind at a time.")
    spelling: dict[str, Any] = {}
    frames = []
    for table in tables:
        for name in reading.named:
            find_column(table.frame.columns, name, table.name)
        distinct = len(set(map(folded, table.frame.columns))) == table.frame.shape[1]
        renamed = table.frame.rename(columns=lambda name: spelling.setdefault(folded(name), name))
        frames.append(renumbered(renamed if distinct else table.frame))
    frame = pd.concat(frames, ignore_index=True)
    file_column = free_name("file", frame.columns)
    frame.insert(0, file_column, np.repeat([table.name for table in tables], list(map(len, frames))))
    firsts = list(accumulate(map(len, frames), initial=0))

    def place(row: int) -> str:
        index = bisect_right(firsts, row) - 1
        return tables[index].place(row - firsts[index])

    return replace(tables[0], frame=frame, place=place, file_column=file_column)
