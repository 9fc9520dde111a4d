"""A source's unpacked bytes, a chunk at a time."""

from collections.abc import Iterator
from contextlib import suppress

from logprobe.corpus.files.sources import Source, opened
from logprobe.errors import first_line
from logprobe.text.files.compression import DAMAGE, coded

_CHUNK = 1 << 16  # always the same, so that every reader of a damaged stream gets equally far


class Damaged(Exception):
    """The rest of a compressed stream can't be unpacked."""


def chunks_of(source: Source, compression: str | None, offset: int) -> Iterator[bytes]:
    """The unpacked bytes from `offset` on. In a compressed file, all before it must be unpacked too."""
    with opened(source) as file, coded(file, compression) as stream:
        skip = offset if compression else offset - file.seek(offset)
        read = stream.read if compression == "zstd" else stream.read1  # which gives up what it has before it fails
        try:
            while chunk := read(_CHUNK):
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))
        except DAMAGE as error:
            why = f"the {compression} stream is cut off or damaged, and the rest can't be read ({first_line(error)})"
            raise Damaged(why) from error


def first_bytes(source: Source, compression: str | None, size: int) -> bytes:
    head = bytearray()
    with suppress(Damaged):
        for chunk in chunks_of(source, compression, 0):
            head += chunk
            if len(head) >= size:
                break
    return bytes(head[:size])
