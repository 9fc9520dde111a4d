"""Whatever the user gave, as a stream of examples. A file is read a part at a time, unless its rows are grouped."""

import glob
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, warn
from logprobe.inputs.arrangement import Texts, arrange, arrangement_of
from logprobe.inputs.cells import clean_file_text
from logprobe.inputs.cells import column_strings as cells_in
from logprobe.inputs.columns import infer_roles
from logprobe.inputs.conversations import Conversation, is_conversation
from logprobe.inputs.documents import make_documents
from logprobe.inputs.read import named_in, read, roles_in
from logprobe.io.finding import find_files, is_data
from logprobe.io.formats.text import read_blocks
from logprobe.io.names import ARROW_SUFFIXES, RECORD_SUFFIXES, TABLE_SUFFIXES, suffix_of
from logprobe.io.options import ReadOptions
from logprobe.io.reader import place_of, read_records
from logprobe.io.sources import Source, resolve_source
from logprobe.io.streams import line_encoding, unpack_whole
from logprobe.io.table import Table
from logprobe.io.tables import read_file
from logprobe.lab.training.examples import Example, Prompted
from logprobe.lab.training.folder import began_without, is_of_version_1
from logprobe.lab.training.version_1 import strings_as_in_version_1, with_turns_as_lines

_TEXTS_AT_ONCE = 1024
_LONGEST_PATH = 1024
_PART_BYTES = 1 << 24  # a long text is cut by this, so a run's digest of its text depends on it
_ROLES = ("column", "context_column", "group", "order")
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{0,7}|\S*/\S*")


def examples_of(given: Any, output: Path) -> Iterator[Example]:
    """Paths and tables are read. Other strings are texts: no path is long enough to be mistaken for a corpus."""
    sources = given if isinstance(given, list | tuple) else [given]
    if sources and all(map(_names_files, sources)):
        yield from strings_in(sources, output)
    elif hasattr(type(given), "columns") or hasattr(type(given), "column_names") or _are_records(sources):
        yield from _examples(read(given, as_typed=began_without(output, "reading")), output)
    elif isinstance(given, Iterator):
        try:
            while some := list(islice(given, _TEXTS_AT_ONCE)):
                for is_read, group in groupby(some, lambda each: isinstance(each, Prompted | Conversation)):
                    alike = list(group)
                    yield from alike if is_read else _examples(alike, output)
        except OSError as error:  # or it would pass for a failure to write
            raise LogprobeError(f"Can't read the texts: {first_line(error)}. Check their source.") from error
    else:
        yield from _examples(given, output)


def validation_of(given: Any, output: Path) -> Iterator[Example]:
    """A mistyped path is long enough to validate on, so it is refused."""
    sources = given if isinstance(given, list | tuple) else [given]
    if all(isinstance(source, str) and _FILE_NAME.fullmatch(source) for source in sources):
        return strings_in(sources, output)
    return examples_of(given, output)


def strings_in(sources: Any, output: Path, region_marker: str | None = None, **options: Any) -> Iterator[Example]:
    """What `read(sources, **options)` holds. The run's own files are no input, though a folder may hold them."""
    roles = {role: options.pop(role, None) for role in _ROLES}
    output = output.expanduser().resolve()
    options["as_typed"] = options.get("as_typed") or began_without(output, "reading")
    reading = ReadOptions(named_in(roles), **options).checked()
    has_na_as_word = began_without(output, "missing_cells")

    def is_input(path: str) -> bool:
        is_new_to_run = is_of_version_1(output) and suffix_of(path) in ARROW_SUFFIXES
        is_wanted = is_data(path) and not is_new_to_run
        return path == "-" or (is_wanted and not Path(path).resolve().is_relative_to(output))

    def in_file(file: Source) -> Iterator[Example]:
        is_grouped = roles["group"] or roles["order"]
        has_records = suffix_of(file.url) in (*TABLE_SUFFIXES, *RECORD_SUFFIXES)
        is_one_text = not (reading.split or reading.wants_table or has_records)
        if is_one_text and (blocks := _blocks(file, reading)):
            yield from blocks
            return
        if is_grouped or is_one_text:
            file = unpack_whole(file)
        found = None  # the first part decides for all
        for table in read_file(file, reading, math.inf if is_grouped else _PART_BYTES):
            if is_of_version_1(output):
                table = with_turns_as_lines(table)
            if has_na_as_word:
                table = _with_na_as_word(table)
            found = found or infer_roles(table, roles_in(table, region_marker, None, reading.as_typed, **roles))
            yield from _examples(Texts(arrange(table, found)), output)

    for source in sources:
        if isinstance(source, str | os.PathLike):
            for path in find_files(os.fspath(source), bool(reading.named), is_input):
                yield from in_file(resolve_source(path))
        else:
            yield from _examples(read(source, region_marker=region_marker, **roles, **options), output)


def _blocks(source: Source, reading: ReadOptions) -> Iterator[str] | None:
    """A large .txt file as several texts, so that it needn't fit in memory."""
    if suffix_of(source.url) != ".txt" or source.size <= _PART_BYTES or reading.encoding:
        return None
    layout, _ = read_records(source, reading)
    if layout.format != "text" or line_encoding(layout.encoding) != layout.encoding:
        return None

    def texts() -> Iterator[str]:
        for note in layout.notes:
            warn(note)
        for block in read_blocks(source, layout, _PART_BYTES):
            if block.fault:
                raise block.fault.at(place_of(source, layout, block, 0))
            yield block.cells[0] if reading.as_typed else clean_file_text(block.cells[0])

    return texts()


def _with_na_as_word(table: Table) -> Table:
    """With R's NA as a word and a workbook's error as an empty cell, as a run that was begun so has them."""
    errors = [(row, doubt._replace(effect="missing")) for row, doubt in table.doubts if doubt.effect == "fault"]
    return replace(table, doubts=errors)


def _as_first_read(texts: Texts) -> Texts:
    """Return them as an older run has them: in the table's order, and trimmed only where a context was named."""
    table, roles = arrangement_of(texts).given
    roles = replace(roles, as_typed=True, order=None if "order" in roles.inferred else roles.order)
    if "context_column" in roles.inferred and "column" not in roles.inferred:
        roles = replace(roles, context_column=[])
    if table.has_cells and roles.context_column:
        joined = [*roles.column, *roles.context_column]
        table = replace(
            table, frame=table.frame.assign(**{name: list(map(str.strip, cells_in(table, name))) for name in joined})
        )
    return Texts(arrange(table, roles, quiet=True))


def _names_files(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if len(source) > _LONGEST_PATH or not source.isprintable():
        return False
    path = os.path.expanduser(source)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _are_records(sources: Any) -> bool:
    return bool(sources) and isinstance(sources[0], dict) and not is_conversation(sources)


def _examples(given: object, output: Path) -> Sequence[Example]:
    is_older = began_without(output, "reading")
    if isinstance(given, Texts) and is_older:
        given = _as_first_read(given)
    if is_of_version_1(output):
        return strings_as_in_version_1(given)
    passages = make_documents(given, None, None, as_typed=not isinstance(given, Texts))
    if passages.ids is not None:
        raise LogprobeError("Training takes texts, and these are token ids. Decode them, or name a column of text.")
    if passages.conversations is not None:
        return [replace(each, options={}) for each in passages.conversations] if is_older else passages.conversations
    if passages.leads is None:
        return passages.texts
    return list(map(Prompted, passages.leads, passages.texts))
