"""Compressed files, which are known by their content and not by their names."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, BinaryIO

import filetype
from filetype.types import archive

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # what unpacking can raise
CHUNK_BYTES = 1 << 16  # always the same, so that every reader of a damaged stream gets equally far

_NAMES = {archive.Gz(): "gzip", archive.Bz2(): "bz2", archive.Xz(): "xz", archive.Zstd(): "zstd"}
_WIDEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long=31` writes it
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": partial(zstd.ZstdDecompressor, options=_WIDEST_WINDOW),
}


def compression_of(head: bytes) -> str | None:
    name = _NAMES.get(filetype.match(head, _NAMES))
    is_text = name == "bz2" and not head[3:4].isdigit()  # which begins with the letters BZh
    return None if is_text else name


def unpacked(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression in _DECOMPRESSORS:
        return filter(None, _every_stream(file, _DECOMPRESSORS[compression]))
    read = gzip.GzipFile(fileobj=file).read1 if compression else file.read
    return iter(partial(read, CHUNK_BYTES), b"")


def packing(file: BinaryIO, compression: str | None) -> Any:
    """A stream for a `with` block, which packs what is written to it."""
    match compression:
        case "gzip":
            return gzip.GzipFile("", "wb", 6, file, mtime=0)
        case "bz2":
            return bz2.BZ2File(file, "wb")
        case "xz":
            return lzma.LZMAFile(file, "wb")
        case "zstd":
            return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return nullcontext(file)


def _every_stream(file: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """BZ2File, LZMAFile and ZstdFile take padding or a damaged later stream for the file's end, and say nothing."""
    decompressor = None
    for data in iter(partial(file.read, io.DEFAULT_BUFFER_SIZE), b""):
        while decompressor or (data := data.lstrip(b"\0")):
            decompressor = decompressor or new_decompressor()
            yield decompressor.decompress(data, CHUNK_BYTES)
            data = b""
            if decompressor.eof:
                data = decompressor.unused_data
                decompressor = None
            elif decompressor.needs_input:
                break
    if decompressor:
        raise EOFError("it ends before the stream's end marker")
