"""Compressed streams, which are known by their first bytes and not by their names."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, BinaryIO

import pyarrow as pa

from logprobe.corpus.files.sources import Source, opened
from logprobe.errors import first_line

_MAGIC = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd", "bz2": rb"BZh\d(1AY&SY|\x17rE8P)", "xz": rb"\xfd7zXZ\x00"}
_CHUNK = 1 << 16  # always the same, so that every reader of a damaged stream gets equally far


class Damaged(Exception):
    """The rest of a compressed stream can't be unpacked."""


def compression_of(source: Source) -> str | None:
    head = first_bytes(source, None, 16)
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def chunks_of(source: Source, compression: str | None, offset: int) -> Iterator[bytes]:
    """The unpacked bytes from `offset` on. In a compressed file, all before it must be unpacked too."""
    with opened(source) as file, _coded(file, compression, "rb") as stream:
        skip = offset if compression else offset - file.seek(offset)
        read = stream.read if compression == "zstd" else stream.read1  # which gives up what it has before it fails
        try:
            while chunk := read(_CHUNK):
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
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


def compressing(file: BinaryIO, compression: str | None) -> Any:
    return _coded(file, compression, "wb")


def _coded(file: BinaryIO, compression: str | None, mode: Any) -> Any:
    match compression:
        case "gzip":
            return gzip.GzipFile("", mode, 6, file, mtime=0)
        case "bz2":
            return bz2.BZ2File(file, mode)
        case "xz":
            return lzma.LZMAFile(file, mode)
        case "zstd":
            return (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd")
    return nullcontext(file)
