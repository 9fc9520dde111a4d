"""A source's unpacked bytes: a chunk at a time, some of them, or all."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io import limits
from logprobe.io.compression import CHUNK_BYTES, DAMAGE, compression_of, unpacked
from logprobe.io.decoding import as_utf8, line_encoding
from logprobe.io.record import Damage, Fault, Layout
from logprobe.io.sources import InMemory, Source, opened


class Damaged(Exception):
    """The rest of a stream can't be read."""

    @property
    def fault(self) -> Fault:
        return Damage(str(self), "Check that the file is whole.")


def is_seekable(layout: Layout) -> bool:
    """Whether reading can begin in the middle. Otherwise all that lies before must be unpacked too."""
    is_in_lines = (
        layout.format in ("text", "csv", "jsonl", "fasta") and line_encoding(layout.encoding) == layout.encoding
    )
    return layout.compression is None and (is_in_lines or layout.format == "parquet")


def as_stored(source: Source) -> Layout:
    """A layout under which the chunks are the file's unpacked bytes, whatever they are."""
    with opened(source) as file:
        return Layout("text", compression_of(file.read(CHUNK_BYTES)))


def chunks_of(source: Source, layout: Layout) -> Iterator[bytes]:
    """From the layout's offset on, in the encoding of its lines."""
    with opened(source) as file:
        skip = layout.offset
        if is_seekable(layout):
            skip -= file.seek(layout.offset)
        chunks = unpacked(file, layout.compression)
        if line_encoding(layout.encoding) != layout.encoding:
            chunks = as_utf8(chunks, layout.encoding)
        try:
            for chunk in chunks:
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))
        except (*DAMAGE, UnicodeError) as error:
            kind = layout.encoding if isinstance(error, UnicodeError) else layout.compression
            why = f"the {kind} stream is cut off or damaged, and the rest can't be read ({first_line(error)})"
            raise Damaged(why) from error


def first_bytes(source: Source, layout: Layout, size: int) -> bytes:
    head = bytearray()
    with suppress(Damaged):
        for chunk in chunks_of(source, layout):
            head += chunk
            if len(head) >= size:
                break
    return bytes(head[:size])


def skipping_to(source: Source, layout: Layout, is_wanted: Callable[[bytes], bool]) -> Layout | None:
    """The layout, moved to the start of the line in which the first wanted chunk begins."""
    start = offset = layout.offset
    with suppress(Damaged):
        for chunk in chunks_of(source, layout):
            if is_wanted(chunk):
                return replace(layout, offset=start)
            if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
                start = offset + end + 1
            offset += len(chunk)
    return None


def all_bytes(source: Source, layout: Layout, counts_lines: bool = False) -> bytes:
    """Raises Damaged, and refuses more than the limit."""
    held = io.BytesIO()
    n_lines = 0
    for chunk in chunks_of(source, layout):
        held.write(chunk)
        if counts_lines:
            n_lines += chunk.count(b"\n") or chunk.count(b"\r")
        limits.check_unpacked(source.name, held.tell(), n_lines)
    return held.getvalue()


def held_if_small(source: Source) -> Source:
    """Return a small file in memory, since finding its layout takes several readings."""
    if source.size >= CHUNK_BYTES or isinstance(source, InMemory):
        return source
    with opened(source) as file:
        return InMemory(source.name, source.url, source.size, source.stamp, file.read())


def unpacked_whole(source: Source) -> Source:
    """Return a source that is cheap to read several times: in memory if it is small or compressed, and unpacked."""
    source = held_if_small(source)
    layout = as_stored(source)
    if layout.compression is None:
        return source
    try:
        data = all_bytes(source, layout, counts_lines=True)
    except Damaged as damage:
        raise LogprobeError(f"Can't read {source.name}: {damage}. {damage.fault.fix}") from damage
    return InMemory(source.name, source.url, len(data), source.stamp, data)
