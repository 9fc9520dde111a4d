"""Plain text, whole or split into lines or paragraphs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from logprobe.files import limits
from logprobe.files.chunks import Damaged, chunks_of
from logprobe.files.decoding import line_encoding, undecodable
from logprobe.files.lines import lines_in, lines_of
from logprobe.files.record import Fault, Layout, Reading, Record, Records, too_long
from logprobe.files.sources import Source

_LINE_END = re.compile(r"[\r\n]|\Z")


def records_of(source: Source, layout: Layout, reading: Reading) -> Records:
    """A blank line stays as an empty text, so that texts are numbered as the lines are."""
    encoding = line_encoding(layout.encoding)
    records: Iterable[Record]
    if reading.split == "line":
        records = lines_of(source, layout, reading)
    elif reading.split == "paragraph":
        records = _paragraphs(lines_of(source, layout, reading), encoding, reading.max_bytes)
    else:
        records = [_whole(source, layout, reading.max_bytes)]
    for record in records:
        _decode(record, encoding)
        if reading.split and not record.fault:
            record.cells = [_without_line_ends(record.cells[0])]
        yield record


def blocks_of(source: Source, layout: Layout, size: int) -> Records:
    """One long text in parts. Each ends with the last line feed before a multiple of `size` bytes."""
    offset = layout.offset
    line = layout.line
    try:
        for raw in _blocks(chunks_of(source, layout), size - offset, size):
            block = Record(offset, line, len(raw), raw)
            _decode(block, line_encoding(layout.encoding))
            yield block
            offset += len(raw)
            line += raw.count(b"\n")
    except Damaged as damage:
        yield Record(offset, line, 0, b"", damage.fault)


def _blocks(chunks: Iterable[bytes], due: int, size: int) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= due:
            end = held.rfind(b"\n", 0, due) + 1
            yield bytes(held[:end])
            del held[:end]
            due += size - end
    end = held.rfind(b"\n") + 1
    yield bytes(held[:end])
    yield bytes(held[end:])


def _decode(record: Record, encoding: str) -> None:
    if record.fault:
        return
    try:
        record.cells = [record.raw.decode(encoding)]
    except UnicodeDecodeError as error:
        record.fault = undecodable(error, encoding)
        record.line = (record.line or 1) + record.raw.count(b"\n", 0, error.start)


def _without_line_ends(text: str) -> str:
    """A line without its end, or a paragraph without the blank lines after it."""
    end = _LINE_END.search(text, len(text.rstrip()))
    assert end is not None
    return text[: end.start()]


def _whole(source: Source, layout: Layout, max_bytes: int | None) -> Record:
    whole = Record(layout.offset, layout.line, 0, b"")  # an empty file is an empty text
    chunks = []
    try:
        for chunk in chunks_of(source, layout):
            if not too_long(whole.size, max_bytes):
                chunks.append(chunk)
            whole.size += len(chunk)
    except Damaged as damage:
        whole.fault = damage.fault
    whole.raw = b"".join(chunks)
    if fault := too_long(whole.size, max_bytes):
        whole.fault = Fault(f"{fault.reason}; a text file is one document unless --split is given", fault.fix)
    elif max_bytes is None and whole.size > limits.MAX_LINE_BYTES:
        return next((line for line in lines_in(chunks, layout, None) if line.fault), whole)
    return whole


def _paragraphs(lines: Iterable[Record], encoding: str, max_bytes: int | None) -> Iterator[Record]:
    """Each with the blank lines after it, so that any choice of them is a file of the same paragraphs."""
    paragraph = None
    parts: list[bytes] = []
    has_ended = False
    for line in lines:
        is_blank = line.fault is None and not line.raw.decode(encoding, "replace").strip()
        if paragraph and has_ended and not is_blank:
            yield _joined(paragraph, parts, max_bytes)
            paragraph = None
        if paragraph is None:
            if is_blank:
                continue
            paragraph = replace(line, size=0)
            parts = []
        if not too_long(paragraph.size, max_bytes):
            parts.append(line.raw)
        paragraph.size += line.size
        paragraph.fault = paragraph.fault or line.fault
        has_ended = is_blank
    if paragraph:
        yield _joined(paragraph, parts, max_bytes)


def _joined(paragraph: Record, parts: list[bytes], max_bytes: int | None) -> Record:
    return replace(paragraph, raw=b"".join(parts), fault=too_long(paragraph.size, max_bytes) or paragraph.fault)
