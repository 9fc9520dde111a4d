"""Read whatever the user gave as a stream of examples. Each file is read by itself, as `logprobe.read` reads it."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, warn
from logprobe.inputs.arrangement import Texts
from logprobe.inputs.batches import read_batches
from logprobe.inputs.cells import clean_file_text
from logprobe.inputs.conversations import Conversation, is_conversation
from logprobe.inputs.documents import Documents, make_batch, make_documents
from logprobe.inputs.read import named_columns
from logprobe.inputs.roles import ColumnOptions
from logprobe.io.finding import find_files, is_data
from logprobe.io.formats.text import read_blocks
from logprobe.io.names import suffix_of
from logprobe.io.options import ReadOptions
from logprobe.io.reader import place_of, read_records
from logprobe.io.sources import Copy, copy_pipes, resolve_source
from logprobe.io.streams import line_encoding
from logprobe.lab.training.examples import Example, Prompted

_TEXTS_AT_ONCE = 1024
_LONGEST_PATH = 1024
_PART_BYTES = 1 << 24  # a long text is cut by this, so a run's digest of its text depends on it
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{0,7}|\S*/\S*")


def read_examples(given: Any, output: Path, *, is_validation: bool = False) -> Iterator[Example]:
    """Yield the examples of `train`'s input. Paths and tables are read, and other strings are texts.

    A mistyped path is too short to train on. It is long enough to validate on, so there it counts as a path.
    """
    sources = given if isinstance(given, list | tuple) else [given]
    look_like_paths = is_validation and all(isinstance(each, str) and _FILE_NAME.fullmatch(each) for each in sources)
    if look_like_paths or (sources and all(map(_names_files, sources))):
        yield from read_sources(sources, output, ColumnOptions(), ReadOptions())
    elif _is_table(given):
        yield from read_sources([given], output, ColumnOptions(), ReadOptions())
    elif isinstance(given, Iterator):
        try:
            while some := list(islice(given, _TEXTS_AT_ONCE)):
                for is_read, alike in groupby(some, lambda each: isinstance(each, Prompted | Conversation)):
                    items = list(alike)
                    yield from items if is_read else _to_examples(make_batch(items, None, None, as_typed=True))
        except OSError as error:  # or it would pass for a failure to write
            wording = "Can't read the texts: {cause}. Check their source."
            raise LogprobeError(wording, kind="read failed", cause=first_line(error)) from error
    else:
        yield from _to_examples(make_documents(given, None, None, as_typed=not isinstance(given, Texts)))


def read_sources(sources: Any, output: Path, columns: ColumnOptions, reading: ReadOptions) -> Iterator[Example]:
    """Yield the examples of paths, globs, folders and tables. The run's own files in `output` are left out."""
    output = output.expanduser().resolve()
    reading = reading.replace(named=named_columns(columns))

    def is_input(path: str) -> bool:
        return path == "-" or (is_data(path) and not Path(path).resolve().is_relative_to(output))

    for source in sources:
        is_path = isinstance(source, str | os.PathLike)
        for each in copy_pipes(find_files(os.fspath(source), bool(reading.named), is_input)) if is_path else [source]:
            if is_path and (blocks := _read_large_text(each, reading)):
                yield from blocks
                continue
            for documents in read_batches(each, columns, reading, batch_bytes=_PART_BYTES, scan=False):
                yield from _to_examples(documents)


def _read_large_text(file: str | Copy, reading: ReadOptions) -> Iterator[str] | None:
    """Cut a large .txt file into several texts, so that it needn't fit in memory. Return None for any other file."""
    url = file if isinstance(file, str) else file.url
    if suffix_of(url) != ".txt" or reading.split or reading.wants_table or reading.encoding:
        return None
    source = resolve_source(file) if isinstance(file, str) else file
    if source.size <= _PART_BYTES:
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


def _names_files(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if len(source) > _LONGEST_PATH or not source.isprintable():
        return False
    path = os.path.expanduser(source)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _is_table(given: Any) -> bool:
    """Say whether this is a data frame, a dataset, or rows as dicts."""
    rows = given if isinstance(given, list | tuple) else [given]
    are_rows = bool(rows) and isinstance(rows[0], dict) and not is_conversation(rows)
    return are_rows or hasattr(type(given), "columns") or hasattr(type(given), "column_names")


def _to_examples(documents: Documents) -> Sequence[Example]:
    if documents.text_only("Training").ids is not None:
        raise LogprobeError("Training takes texts, and these are token ids. Decode them, or name a column of text.")
    if documents.conversations is not None:
        return documents.conversations
    return documents.texts if documents.leads is None else list(map(Prompted, documents.leads, documents.texts))
