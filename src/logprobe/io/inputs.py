"""From paths, globs, folders and data frames to one table."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError, check_unicode
from logprobe.io.columns import find_column, folded, free_name
from logprobe.io.finding import find_files
from logprobe.io.frames import table_of_frame
from logprobe.io.options import ReadOptions
from logprobe.io.sources import file_or_pipe
from logprobe.io.table import Origin, Presets, Table, column_of, concatenated, renumbered
from logprobe.io.tables import table_of, tables_of, with_fields


@dataclass(frozen=True)
class Typed:
    """Texts given on the command line."""

    texts: list[str]


def read_table(source: object, reading: ReadOptions) -> Table:
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if sources and isinstance(sources[0], dict):
        return with_fields(table_of_frame(sources), reading.named)
    tables: list[Table] = []
    paths: list[str] = []
    for each in sources:
        if isinstance(each, str | os.PathLike):
            found = find_files(os.fspath(each), bool(reading.named or reading.as_table))
            tables += [table_of(file_or_pipe(path), reading) for path in found]
            paths += [path for path in found if path != "-"]
        elif isinstance(each, Typed):
            tables.append(_typed(each.texts))
        else:
            tables.append(with_fields(table_of_frame(each), reading.named))
    if not tables:
        raise LogprobeError("There is nothing to read. Give a path or a data frame.")
    table = tables[0] if len(tables) == 1 else _stacked(tables, reading, {})
    return replace(table, paths=tuple(paths))


def read_parts(paths: list[str], reading: ReadOptions, part_bytes: int) -> Iterator[Table]:
    """What `read_table` gives for these files, about so many bytes at a time. Columns may differ between parts."""
    if len(paths) == 1:
        yield from tables_of(file_or_pipe(paths[0]), reading, part_bytes)
        return
    spelling: dict[str, Any] = {}
    first: list[Table] = []  # without its rows, to check the others against
    held: list[Table] = []
    n_bytes = 0
    for table in (table for path in paths for table in tables_of(file_or_pipe(path), reading, part_bytes)):
        first = first or [replace(table, frame=table.frame[:0].copy(), doubts=[])]
        held.append(table)
        n_bytes += table.frame.memory_usage(deep=True).sum()
        if n_bytes >= part_bytes:
            yield _stacked(first + held, reading, spelling)
            held = []
            n_bytes = 0
    if held:
        yield _stacked(first + held, reading, spelling)


def _typed(texts: list[str]) -> Table:
    check_unicode(texts)
    frame = pd.DataFrame({"text": column_of(texts)})
    return Table(frame, [Origin("-t", "text", range(1, len(texts) + 1))], plain=True)


def _stacked(tables: list[Table], reading: ReadOptions, spelling: dict[str, Any]) -> Table:
    """One below the other, with a first column that names each row's file.

    `spelling` keeps that of each column, as the first file that has it spells it.
    """
    kinds = {table.plain: table.name for table in reversed(tables)}
    if len(kinds) > 1:
        raise LogprobeError(f"{kinds[True]} is plain text and {kinds[False]} is a table. Read one kind at a time.")
    formats = {table.presets and table.presets.format: table.name for table in reversed(tables)}
    if len(formats) > 1:
        raise LogprobeError(f"{' and '.join(formats.values())} are in different formats. Read one kind at a time.")
    frames = []
    origins = []
    doubts = []
    first = 0
    for table in tables:
        columns = table.frame.columns
        for name in reading.named:
            find_column(columns, name, table.name)
        renamed = {name: spelling.setdefault(folded(name), name) for name in columns}
        if len(set(renamed.values())) < len(columns):
            renamed = {}
        frames.append(renumbered(table.frame.rename(columns=renamed)))
        origins.append(replace(table.origins[0], first=first))
        for row, doubt in table.doubts:
            doubts.append((first + row, doubt._replace(column=renamed.get(doubt.column, doubt.column))))
        first += len(table.frame)

    frame = concatenated(frames)
    file_column = free_name("file", frame.columns)
    frame.insert(0, file_column, np.repeat([table.name for table in tables], list(map(len, frames))))
    stacked = replace(tables[0], frame=frame, origins=origins, doubts=doubts)
    return replace(stacked, file_column=file_column, presets=_presets_of(tables))


def _presets_of(tables: list[Table]) -> Presets | None:
    each = [table.presets for table in tables if table.presets is not None]
    if not each:
        return None
    gaps = each[0].gaps and [gap for presets in each for gap in presets.gaps or ()]
    return replace(each[0], gaps=gaps, suites=tuple(suite for presets in each for suite in presets.suites))
