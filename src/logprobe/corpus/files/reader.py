"""What kind of file a source is, and its records from any place on."""

import codecs
import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice

from logprobe.corpus.files import delimited, parquet
from logprobe.corpus.files.chunks import chunks_of, first_bytes
from logprobe.corpus.files.fields import spelling_in
from logprobe.corpus.files.lines import lines_of, paragraphs_of, whole_of
from logprobe.corpus.files.record import Layout, Reading, Record
from logprobe.corpus.files.sources import SUFFIXES, Source, opened, suffix_of
from logprobe.errors import LogprobeError
from logprobe.text.files.compression import MAGIC_BYTES, compression_of
from logprobe.text.files.decoding import count_controls
from logprobe.text.files.names import DELIMITER_OF
from logprobe.text.files.stream import PARQUET, ZIP

_HEAD_BYTES = 1 << 20


def layout_of(source: Source, reading: Reading) -> Layout:
    suffix, name = suffix_of(source.url), source.name
    compression = compression_of(first_bytes(source, None, MAGIC_BYTES))
    head = first_bytes(source, compression, _HEAD_BYTES)
    if suffix == ".parquet" or (head.startswith(PARQUET) and suffix not in SUFFIXES):
        if compression:
            raise LogprobeError(f"{name} is Parquet inside {compression}. Unpack it first.")
        return Layout("parquet", parquet.text_column(parquet.schema_of(source), reading.column, name), line=0)
    _check_is_text(head, name)
    offset = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    format = SUFFIXES.get(suffix) or ("jsonl" if re.match(rb'\s*\{\s*"', head[offset:]) else "text")
    bare = re.sub(rb'"[^"]*("|$)', b"", head) if format == "csv" else head  # a cell's line breaks end no row
    newline = "\r" if bare.count(b"\r") > 2 * bare.count(b"\n") else "\n"
    layout = Layout(format, reading.column, compression, newline, offset)
    if format == "jsonl":
        return replace(layout, column=spelling_in(islice(_lines(source, layout, reading), 100), reading))
    if format == "csv":
        layout = delimited.with_header(layout, _lines(source, layout, reading), DELIMITER_OF[suffix], reading, name)
        if not layout.quoted and reading.quoting is None:
            return replace(layout, quoted=delimited.quotes_enclose(_lines(source, layout, reading), layout, reading))
    return layout


def records_of(source: Source, layout: Layout, reading: Reading) -> Generator[Record, None, None]:
    """From the layout's offset and line on, which must be where a record begins."""
    lines = _lines(source, layout, reading)
    if layout.format == "parquet":
        with opened(source) as file:
            yield from parquet.rows_of(file, layout.column, layout.offset, reading.max_bytes)
    elif layout.format == "jsonl":
        yield from (line for line in lines if line.fault or not line.raw.isspace())
    elif layout.format == "csv":
        yield from delimited.rows_of(lines, layout, reading)
    elif reading.split == "paragraph":
        yield from paragraphs_of(lines, reading.encoding or "utf-8", reading.max_bytes)
    else:
        yield from lines if reading.split == "line" else whole_of(lines, layout.offset, reading.max_bytes)


def _lines(source: Source, layout: Layout, reading: Reading) -> Iterator[Record]:
    chunks = chunks_of(source, layout.compression, layout.offset)
    return lines_of(chunks, layout.newline.encode(), layout.offset, layout.line, reading.max_bytes)


def _check_is_text(head: bytes, name: str) -> None:
    if head.startswith(ZIP) or head[257:262] == b"ustar":
        raise LogprobeError(f"{name} is an archive or a workbook. Unpack it, or save it as csv.")
    is_wide = len(head) > 1 and any(head[i:200:2].count(0) > len(head[:200]) / 4 and head[1 - i] for i in (0, 1))
    if is_wide or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise LogprobeError(
            f"{name} is UTF-16, UTF-32 or not text. Convert it to UTF-8, such as with iconv -f utf-16 -t utf-8."
        )
    # Text has a bad record now and then, which is set aside. Here one byte in fifty is a control code.
    if count_controls(head) > max(100, len(head) / 50) and head.decode(errors="replace").count("\ufffd") > 100:
        raise LogprobeError(f"{name} is binary data, not text. Leave it out of the inputs.")
