"""Compressed streams, which are known by their first bytes and not by their names."""

import bz2
import gzip
import lzma
import re
import zlib
from contextlib import nullcontext
from typing import Any, BinaryIO

import pyarrow as pa

DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError)  # what reading one can raise
MAGIC_BYTES = 16
_MAGIC = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd", "bz2": rb"BZh\d(1AY&SY|\x17rE8P)", "xz": rb"\xfd7zXZ\x00"}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def coded(file: BinaryIO, compression: str | None, mode: Any = "rb") -> Any:
    """A stream for a `with` block, which unpacks what is read, or packs what is written."""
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
