"""A file's bytes, decompressed if need be."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

from logprobe.errors import LogprobeError, first_line

MAX_LINE_BYTES = 100_000_000
PARQUET, ZIP = b"PAR1", b"PK\x03\x04"

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CHUNK = 1 << 20


def read_bytes(source: str, name: str) -> bytes:
    """`source` is a path, or "-" for standard input. An endless line is refused before it fills the memory."""
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
            chunk = file.read(_CHUNK)
            if codec := next((codec for magic, codec in _CODECS.items() if chunk.startswith(magic)), None):
                file = stack.enter_context(pa.CompressedInputStream(pa.BufferReader(chunk + file.read()), codec))
                chunk = file.read(_CHUNK)
            if chunk.startswith((PARQUET, ZIP)):
                return b"".join([chunk, *iter(lambda: file.read(_CHUNK), b"")])
            chunks, line = [], 0
            while chunk:
                chunks.append(chunk)
                last_break = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
                line = line + len(chunk) if last_break < 0 else len(chunk) - last_break - 1
                if line > MAX_LINE_BYTES:
                    number = 1 + sum(each.count(b"\n") for each in chunks)
                    raise LogprobeError(
                        f"{name}, line {number:,}: the line is over the limit of {MAX_LINE_BYTES / 1e6:,.0f} MB. "
                        "Break it up, or write JSON with a record on each line."
                    )
                chunk = file.read(_CHUNK)
            return b"".join(chunks)
    except OSError as error:
        raise LogprobeError(
            f"Can't read {name}: {error.strerror or first_line(error)}. Check that it is whole and readable."
        ) from error
