"""A stream cut into lines, of which no more than a limit is ever held."""

import io
import re
from collections.abc import Iterable, Iterator

from logprobe.io import limits
from logprobe.io.chunks import Damaged, chunks_of
from logprobe.io.options import ReadOptions
from logprobe.io.record import Fault, Layout, Record, Records, too_long
from logprobe.io.sources import Source


def lines_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    return lines_in(chunks_of(source, layout), layout, reading.max_bytes)


def lines_in(chunks: Iterable[bytes], layout: Layout, max_bytes: int | None) -> Records:
    """The unreadable end of a stream is one last record, with whatever there is of its line."""
    limit = max_bytes or limits.MAX_LINE_BYTES
    offset = layout.offset
    line = layout.line
    begun: list[bytes] = []  # the parts of a line that has not ended yet
    n_begun = 0
    try:
        for chunk in _with_whole_line_ends(chunks):
            *ended, rest = _cut(chunk, layout.newline)
            for raw in ended:
                size = len(raw)
                if begun:
                    raw = b"".join([*begun, raw])
                    size += n_begun
                    begun.clear()
                    n_begun = 0
                yield Record(offset, line, size, raw, long_line(size, max_bytes) if size > limit else None)
                offset += size
                line += 1
            if n_begun <= limit:
                begun.append(rest)
            n_begun += len(rest)
    except Damaged as damage:
        yield Record(offset, line, n_begun, b"".join(begun), damage.fault)
    else:
        if n_begun:
            yield Record(offset, line, n_begun, b"".join(begun), long_line(n_begun, max_bytes))


def long_line(size: int, max_bytes: int | None) -> Fault | None:
    if max_bytes is None and size > limits.MAX_LINE_BYTES:
        reason = f"the line is over the limit of {limits.MAX_LINE_BYTES / 1e6:,.0f} MB"
        return Fault(reason, "Break it up, or write JSON with a record on each line.")
    return too_long(size, max_bytes)


def _cut(chunk: bytes, newline: str | None) -> list[bytes]:
    """The lines that end in it, and then the rest."""
    if newline == "\r":
        return re.split(b"(?<=\r)", chunk)
    lines = io.BytesIO(chunk).readlines() if newline else chunk.splitlines(keepends=True)
    is_open = chunk and chunk[-1] not in (newline or "\r\n").encode()
    return lines if is_open else [*lines, b""]


def _with_whole_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A CR at a chunk's end waits for the LF that may follow."""
    held = b""
    for chunk in chunks:
        joined = held + chunk
        held = b"\r" * joined.endswith(b"\r")
        yield joined.removesuffix(held)
    yield held
