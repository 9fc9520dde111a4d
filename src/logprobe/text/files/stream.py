"""A file's bytes, decompressed if need be."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from logprobe.errors import LogprobeError, first_line
from logprobe.text.files.compression import DAMAGE, MAGIC_BYTES, coded, compression_of

MAX_LINE_BYTES = 100_000_000
PARQUET, ZIP = b"PAR1", b"PK\x03\x04"
_CHUNK = 1 << 20


@contextmanager
def unpacked(source: str, name: str) -> Iterator[Any]:
    """`source` is a path, or "-" for standard input."""
    if source == "-" and sys.stdin is None:
        raise LogprobeError("Standard input is closed. Give a file.")
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
            file = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
            yield stack.enter_context(coded(file, compression_of(file.peek(MAGIC_BYTES))))
    except DAMAGE as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise LogprobeError(f"Can't read {name}: {why}. Check that it is whole and readable.") from error


def read_bytes(source: str, name: str) -> bytes:
    """An endless line is refused before it fills the memory."""
    chunks: list[bytes] = []
    line = 0
    with unpacked(source, name) as file:
        for chunk in iter(partial(file.read, _CHUNK), b""):
            chunks.append(chunk)
            last_break = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
            line = line + len(chunk) if last_break < 0 else len(chunk) - last_break - 1
            if line > MAX_LINE_BYTES and not chunks[0].startswith((PARQUET, ZIP)):
                number = 1 + sum(each.count(b"\n") for each in chunks)
                raise LogprobeError(
                    f"{name}, line {number:,}: the line is over the limit of {MAX_LINE_BYTES / 1e6:,.0f} MB. "
                    "Break it up, or write JSON with a record on each line."
                )
    return b"".join(chunks)
