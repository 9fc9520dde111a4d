"""Plain text, whole or split into lines or paragraphs."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import methodcaller

from logprobe.io import limits
from logprobe.io.options import ReadOptions
from logprobe.io.record import Fault, Layout, Record, Records, too_long
from logprobe.io.sources import Source
from logprobe.io.streams import DamagedStream, decoding_fault, line_encoding, read_chunks, read_lines, split_lines


def _without_blank_lines(paragraph: str) -> str:
    words = paragraph.rstrip()
    return words + re.split(r"[\r\n]", paragraph[len(words) :], maxsplit=1)[0]


_TRIMMED: dict[str | None, Callable[[str], str]] = {
    None: str,
    "line": methodcaller("rstrip", "\r\n"),
    "paragraph": _without_blank_lines,
}


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    """A blank line stays as an empty text, so that texts are numbered as the lines are."""
    encoding = line_encoding(layout.encoding)
    records: Iterable[Record]
    if reading.split == "line":
        records = read_lines(source, layout, reading)
    elif reading.split == "paragraph":
        records = _paragraphs(read_lines(source, layout, reading), encoding, reading.max_bytes)
    else:
        records = [_whole(source, layout, reading.max_bytes)]
    trimmed = _TRIMMED[reading.split]
    for record in records:
        yield _decoded(record, encoding, trimmed)


def read_blocks(source: Source, layout: Layout, size: int) -> Records:
    """One long text in parts. Each ends with the last line feed before a multiple of `size` bytes."""
    offset = layout.offset
    line = layout.line
    try:
        for raw in _blocks(read_chunks(source, layout), size - offset, size):
            yield _decoded(Record(offset, line, len(raw), raw), line_encoding(layout.encoding), str)
            offset += len(raw)
            line += raw.count(b"\n")
    except DamagedStream as damage:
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


def _decoded(record: Record, encoding: str, trimmed: Callable[[str], str]) -> Record:
    try:
        record.cells = [trimmed(record.raw.decode(encoding))]
    except UnicodeDecodeError as error:
        if not record.fault:
            record.fault = decoding_fault(error, encoding)
            record.line = (record.line or 1) + record.raw.count(b"\n", 0, error.start)
    return record


def _whole(source: Source, layout: Layout, max_bytes: int | None) -> Record:
    whole = Record(layout.offset, layout.line, 0, b"")  # an empty file is an empty text
    chunks = []
    try:
        for chunk in read_chunks(source, layout):
            if not too_long(whole.size, max_bytes):
                chunks.append(chunk)
            elif max_bytes is None:  # then the message doesn't tell the size
                break
            whole.size += len(chunk)
    except DamagedStream as damage:
        whole.fault = damage.fault
    if fault := too_long(whole.size, max_bytes):
        fault = Fault(f"{fault.reason}; a text file is one document unless split= is given", fault.fix)
        return replace(whole, raw=_join_start(chunks, max_bytes), fault=fault)
    whole.raw = b"".join(chunks)
    if max_bytes is None and whole.size > limits.MAX_LINE_BYTES:
        return next((line for line in split_lines(chunks, layout, None) if line.fault), whole)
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
    if fault := too_long(paragraph.size, max_bytes):
        return replace(paragraph, raw=_join_start(parts, max_bytes), fault=fault)
    return replace(paragraph, raw=b"".join(parts))


def _join_start(parts: list[bytes], max_bytes: int | None) -> bytes:
    return b"".join(parts) if max_bytes else parts[0]
