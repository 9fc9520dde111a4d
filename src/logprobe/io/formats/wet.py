"""Common Crawl's WET files: a record for each page, with the text that was extracted from it."""

import re
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.io import limits
from logprobe.io.options import ReadOptions
from logprobe.io.record import Damage, Layout, Record, Records, too_long
from logprobe.io.sources import Source
from logprobe.io.streams import DamagedStream, decoding_fault, read_chunks

_FIELDS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
HEADER = (*_FIELDS, "text")
_CHECK_IT = "Check that the file is whole."


def is_warc(head: bytes) -> bool:
    return re.match(rb"WARC/\d\.\d+\r?\n[\w-]+:", head) is not None


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    """The layout's offset counts records."""
    yield from islice(_pages(source, layout, reading.max_bytes or limits.MAX_LINE_BYTES), layout.offset, None)


def _pages(source: Source, layout: Layout, max_bytes: int) -> Iterator[Record]:
    warcio = optional_module("warcio", "wet", "A WET file")
    chunks = read_chunks(source, Layout("text", layout.compression))
    number = 0
    try:
        for entry in warcio.ArchiveIterator(SimpleNamespace(read=lambda size: next(chunks, b"")), no_record_parse=True):
            if entry.rec_type == "response":
                raise LogprobeError(f"{source.name} holds web pages as they were served. Give its WET file instead.")
            if entry.rec_type == "conversion":
                yield _page(entry, number, max_bytes)
                number += 1
    except DamagedStream as damage:
        yield Record(number, None, 0, b"", damage.fault)
    except warcio.exceptions.ArchiveLoadFailed as error:
        yield Record(number, None, 0, b"", Damage(f"the rest can't be read as WET ({first_line(error)})", _CHECK_IT))


def _page(entry: Any, number: int, max_bytes: int) -> Record:
    content = entry.raw_stream.read(max_bytes)
    raw = entry.rec_headers.to_bytes() + content + b"\r\n\r\n"
    record = Record(number, None, len(raw), raw, too_long(entry.length or 0, max_bytes))
    if not record.fault and len(content) != entry.length:
        record.fault = Damage("the page is cut off", _CHECK_IT)
    try:
        record.cells = [*map(entry.rec_headers.get_header, _FIELDS.values()), content.decode()]
    except UnicodeDecodeError as error:
        record.fault = record.fault or decoding_fault(error, "utf-8")
    return record
