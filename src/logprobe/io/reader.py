"""The one reader: what kind of file a source is, and its records from any place on. A bad one has a fault."""

import codecs
import re
from dataclasses import replace
from json import detect_encoding as detect_json_encoding
from pathlib import Path

import filetype
import pyarrow as pa
from filetype.types import archive

from logprobe.core.errors import LogprobeError
from logprobe.io.field.recognising import field_format
from logprobe.io.formats import arrow, batches, delimited, dialect, fasta, json, parquet, plain, wet, workbook
from logprobe.io.names import (
    ARROW_SUFFIXES,
    DELIMITER_OF,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    suffix_of,
)
from logprobe.io.options import ReadOptions
from logprobe.io.record import Format, Layout, Place, Record, Records
from logprobe.io.sources import CHUNK_BYTES, Source, resolve_source
from logprobe.io.streams import detect_encoding, read_head, skip_to, stored_layout, with_byte_order

_READERS = {
    "text": plain.records_of,
    "csv": delimited.records_of,
    "jsonl": json.records_of_lines,
    "json": json.records_of_document,
    "parquet": parquet.records_of,
    "arrow": arrow.records_of,
    "workbook": workbook.records_of,
    "fasta": fasta.records_of,
    "wet": wet.records_of,
}
_PARQUET = b"PAR1\x15"  # the format's mark, and the start of a page
_OLD_FEATHER = b"FEA1\0"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_JSON = re.compile(rb'\s*(\{\s*"|\[\s*[{"\[])')


def read_records(source: Source, reading: ReadOptions) -> tuple[Layout, Records]:
    layout = stored_layout(source)
    head = read_head(source, layout, CHUNK_BYTES)
    suffix = suffix_of(source.url)
    binary = _binary_format(head, suffix, source.name)
    if reading.sheet is not None and binary != "workbook":
        raise LogprobeError(f"{source.name} is not a workbook, so it has no sheets. Leave out sheet=.")
    is_table = binary or suffix in TABLE_SUFFIXES or reading.wants_table
    if is_table and reading.split is not None and not reading.may_be_plain:
        raise LogprobeError(f"{source.name} is read as a table, which has a text in each row. Leave out split=.")

    if binary == "workbook":
        return workbook.read(source, layout, reading)
    if binary is not None:
        schema = read_schema(source, replace(layout, format=binary))
        layout = batches.layout_with(schema, layout, binary, source.name)
        return layout, records_from(source, layout, reading)
    if wet.is_warc(head):
        layout = replace(layout, format="wet", header=wet.HEADER)
        return layout, records_from(source, layout, reading)
    layout = _as_text(source, layout, reading, head)
    head = read_head(source, layout, CHUNK_BYTES)
    _check_is_text(head, suffix, source.name)
    if fasta.is_fasta(head, suffix) and not (reading.as_typed and reading.split):
        layout = replace(layout, format="fasta", header=fasta.HEADER)
        return layout, records_from(source, layout, reading)
    if suffix in JSON_SUFFIXES or (is_table and _is_unnamed_json(head, suffix, reading)):
        return json.read(source, layout, reading)
    if suffix in DELIMITER_OF or (is_table and not reading.may_be_plain):
        layout = dialect.layout_of(source, layout, reading, DELIMITER_OF.get(suffix, "\t"))
    elif is_table:
        layout = dialect.layout_if_table(source, layout, reading, head) or layout
    if layout.format == "text":
        _check_no_markup(head, source, reading)
        layout = replace(layout, header=("text",))
    return layout, records_from(source, layout, reading)


def records_from(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    """From the layout's offset and line on, which must be where a record begins."""
    return _READERS[layout.format](source, layout, reading)


def read_schema(source: Source, layout: Layout) -> pa.Schema:
    """Of a file that is `in_batches`. It is empty if the file can't be opened."""
    return arrow.schema_of(source) if layout.format == "arrow" else parquet.schema_of(source)


def read_batches(source: Source, layout: Layout) -> batches.Batches:
    """The records of a file that is `in_batches`, many at a time."""
    read = arrow.batches_of if layout.format == "arrow" else parquet.batches_of
    return read(source, layout.offset)


def field_layout(source: Source, reading: ReadOptions) -> tuple[Layout, str | None]:
    """Which of the field's formats the file is in, if any, and then the layout under which it is text."""
    layout = stored_layout(source)
    head = read_head(source, layout, CHUNK_BYTES)
    may_be_wide = b"\0" in head  # as UTF-16 is
    if _binary_format(head, suffix_of(source.url), source.name) or not (may_be_wide or field_format(head, source.url)):
        return layout, None
    layout = _as_text(source, layout, reading, head)
    head = read_head(source, layout, CHUNK_BYTES)
    _check_is_text(head, suffix_of(source.url), source.name)
    return layout, field_format(head, source.url)


def read_text_file(path: Path) -> str:
    """A file of settings, in whichever encoding it was saved."""
    source = resolve_source(str(path))
    stored = stored_layout(source)
    return whole_text(source, _as_text(source, stored, ReadOptions(), read_head(source, stored, CHUNK_BYTES)))


def whole_text(source: Source, layout: Layout) -> str:
    whole = next(records_from(source, layout, ReadOptions()))
    if whole.fault:
        raise whole.fault.at(place_of(source, layout, whole, 0))
    return whole.cells[0]


def place_of(source: Source, layout: Layout, record: Record, number: int) -> Place:
    """`number` is the record's in its file, from 0."""
    name = workbook.name_of_sheet(source, layout)
    unit = "row" if layout.in_batches or layout.format == "workbook" else "line"
    if record.line is None:
        return Place("record" if unit == "line" else unit, number + 1, name)
    return Place(unit, record.line, name)


def _check_no_markup(head: bytes, source: Source, reading: ReadOptions) -> None:
    if not reading.as_typed and (format := field_format(head, source.url)) is not None:
        raise LogprobeError(
            f"{source.name} is in the format of {format}, and as plain text its markup would be scored too. To score "
            "its words, use logprobe score or logprobe.read, without split=. To score the markup, give as_typed=True."
        )


def _binary_format(head: bytes, suffix: str, name: str) -> Format | None:
    if head.startswith(_OLD_EXCEL):
        raise LogprobeError(f"{name} is in Excel's old format, or has a password. Save it as .xlsx, without one.")
    if filetype.match(head, [archive.Tar()]) and b"\0" in head:
        raise LogprobeError(f"{name} is an archive. Unpack it, and give its files.")
    if suffix in WORKBOOK_SUFFIXES or filetype.match(head, [archive.Zip()]):
        return "workbook"
    if suffix == ".parquet" or head.startswith(_PARQUET):
        return "parquet"
    if head.startswith(_OLD_FEATHER):
        raise LogprobeError(f"{name} is in the first version of Feather. Save it with arrow::write_feather in R.")
    is_stream = head.startswith(arrow.STREAM_MARK) and b"\0" in head[:8]
    if suffix in ARROW_SUFFIXES or head.startswith(arrow.FILE_MARK) or is_stream:
        return "arrow"
    return None


def _as_text(source: Source, stored: Layout, reading: ReadOptions, head: bytes) -> Layout:
    """The layout with its encoding, and past any byte-order mark."""
    encoding = with_byte_order(reading.encoding or _encoding(source, stored, head), head)
    layout = replace(stored, encoding=encoding)
    if reading.encoding is None and not encoding.startswith("utf"):
        note = f"{source.name} is not UTF-8, and was read as {encoding}. If that is wrong, give encoding=."
        layout = replace(layout, notes=(note,))
    if read_head(source, layout, len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
        return replace(layout, offset=len(codecs.BOM_UTF8))
    return layout


def _encoding(source: Source, stored: Layout, head: bytes) -> str:
    """JSON is Unicode by its standard. Another file may be plain ASCII for long, so it is judged where that ends."""
    if suffix_of(source.url) in JSON_SUFFIXES or _JSON.match(head):
        return detect_json_encoding(head).removesuffix("-sig")
    telling = skip_to(source, stored, lambda chunk: not chunk.isascii())
    return "utf-8" if telling is None else detect_encoding(read_head(source, telling, dialect.SAMPLE_BYTES))


def _check_is_text(head: bytes, suffix: str, name: str) -> None:
    """Scraped text has a stray control code now and then. Binary data and unmarked UTF-16 have many."""
    # A block of them, as a crash leaves, spoils only a record of a table.
    n_controls = len(re.findall(rb"[\0-\x08]+" if suffix in TABLE_SUFFIXES else rb"[\0-\x08]", head))
    usual = len(head) / 10 if head.isascii() else len(head) / 50
    if b"\0" in head and n_controls > max(1, usual):
        raise LogprobeError(
            f"{name} has NUL bytes, so it is not text, or it is UTF-16 without a byte-order mark. "
            "If it is text, name its encoding, such as encoding=utf-16-le."
        )
    if suffix == ".xls" and head.lstrip().startswith(b"<"):
        raise LogprobeError(f"{name} is a web page or XML under Excel's name. Open it in Excel, and save it as .xlsx.")


def _is_unnamed_json(head: bytes, suffix: str, reading: ReadOptions) -> bool:
    """Whether a file that is not called so holds records in JSON. A plain text may begin as JSON does."""
    if suffix in DELIMITER_OF or not _JSON.match(head):
        return False
    if not reading.may_be_plain or (suffix != ".txt" and head.lstrip().startswith(b"{")):
        return True
    key = re.escape(reading.named[0].split(".")[0])
    return reading.split is None and re.search(rf'"{key}"\s*:'.encode(), head) is not None
