"""Text, JSON Lines and Parquet files that may not fit in memory, read a part at a time."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.errors import LogprobeError, first_line
from logprobe.text.files.decoding import decode
from logprobe.text.files.names import suffix_of
from logprobe.text.files.plain import split_text
from logprobe.text.files.records import read_json
from logprobe.text.files.stream import unpacked
from logprobe.text.files.table import Reading
from logprobe.text.read import read, texts_in

_PART_BYTES = 1 << 24
_PART_ROWS = 4096
_BY_ROW = {"column", "context_column", "region_marker"}  # options of `read` under which each row stands alone
_OPTIONS = {".txt": {"split"}, ".jsonl": _BY_ROW, ".ndjson": _BY_ROW, ".parquet": _BY_ROW}
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def parts_of(path: str, options: dict[str, Any]) -> Iterator[Any]:
    """Lists of strings, or what `read` returns. A small file is one part, and so is one that can't be cut."""
    suffix, given = suffix_of(path), {name: value for name, value in options.items() if value is not None}
    try:
        large = suffix in _OPTIONS and given.keys() <= _OPTIONS[suffix] and os.path.getsize(path) > _PART_BYTES
        if not large or _is_wide(path):
            yield read(path, **given)
        elif suffix == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(_PART_ROWS):
                yield (texts := read(pa.Table.from_batches([batch]), **given))
                given["column"] = texts._roles.column  # the first part's guess holds for all
        else:
            for name, text in _blocks(path, by_paragraph=given.get("split") == "paragraph"):
                if suffix == ".txt":
                    yield split_text(text, given.get("split"))
                elif text.strip():
                    yield (texts := texts_in(read_json(text, name, Reading()), **given))
                    given["column"] = texts._roles.column
    except (OSError, pa.ArrowException) as error:
        raise LogprobeError(f"Can't read {path}: {first_line(error)}. Check that it is whole and readable.") from error


def _is_wide(path: str) -> bool:
    """In UTF-16 and UTF-32, the byte of a line feed can be half of any character."""
    with unpacked(path, path) as file:
        return file.read(4).startswith(_WIDE_MARKS)


def _blocks(path: str, by_paragraph: bool) -> Iterator[tuple[str, str]]:
    """(a name for errors, whole lines or paragraphs)."""
    through_last_break = re.compile(rb"(?s).*\n[^\S\n]*\n" if by_paragraph else rb"(?s).*\n")
    rest, line = b"", 1
    with unpacked(path, path) as file:
        while (more := file.read(_PART_BYTES)) or rest:
            data = rest + more
            found = through_last_break.match(data)
            end = len(data) if not more else found.end() if found else 0
            name = path if line == 1 else f"{path} (counting from its line {line:,})"
            yield name, decode(data[:end], name)
            rest, line = data[end:], line + data.count(b"\n", 0, end)
