"""A stream cut into lines, paragraphs or one whole, of which no more than a limit is ever held."""

from collections.abc import Iterable, Iterator

from logprobe.corpus.files.chunks import Damaged
from logprobe.corpus.files.record import Record, too_long


def lines_of(chunks: Iterable[bytes], newline: bytes, offset: int, line: int, limit: int) -> Iterator[Record]:
    """The unreadable end of a stream is one last record, with whatever there is of its line."""
    parts: list[bytes] = []
    size = 0
    try:
        for chunk in chunks:
            *ended, rest = chunk.split(newline)
            for end in ended:
                size += len(end) + 1
                yield Record(offset, line, size, b"".join([*parts, end, newline]), too_long(size, limit))
                parts, offset, line, size = [], offset + size, line + 1, 0
            size += len(rest)
            if size <= limit or not parts:
                parts.append(rest)
    except Damaged as damage:
        yield Record(offset, line, size, b"".join(parts), str(damage))
    else:
        if size:
            yield Record(offset, line, size, b"".join(parts), too_long(size, limit))


def paragraphs_of(lines: Iterable[Record], encoding: str, limit: int) -> Iterator[Record]:
    """Each with the blank lines after it, so that any choice of them is a file of the same paragraphs."""
    paragraph, ended = _Gathering(limit), False
    for line in lines:
        blank = line.fault is None and not line.raw.decode(encoding, "replace").strip()
        if ended and not blank:
            yield from paragraph.record()
            paragraph = _Gathering(limit)
        if not (blank and paragraph.is_empty):
            paragraph.add(line)
            ended = blank
    yield from paragraph.record()


def whole_of(lines: Iterable[Record], offset: int, limit: int) -> Iterator[Record]:
    whole = _Gathering(limit)
    whole.add(Record(offset, 1, 0, b""))  # an empty file is an empty text
    for line in lines:
        whole.add(line)
    for record in whole.record():
        if record.size > limit:
            record.fault = f"{record.fault}; a text file is one document unless --split is given"
        yield record


class _Gathering:
    def __init__(self, limit: int) -> None:
        self._limit, self._size, self._raw = limit, 0, bytearray()
        self._first: Record | None = None
        self._fault: str | None = None

    @property
    def is_empty(self) -> bool:
        return self._first is None

    def add(self, line: Record) -> None:
        self._first, self._fault = self._first or line, self._fault or line.fault
        if self._size <= self._limit:
            self._raw += line.raw
        self._size += line.size

    def record(self) -> Iterator[Record]:
        if self._first is not None:
            fault = too_long(self._size, self._limit) or self._fault
            yield Record(self._first.offset, self._first.line, self._size, bytes(self._raw), fault)
