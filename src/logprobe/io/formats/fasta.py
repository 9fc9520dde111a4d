"""FASTA: a record for each sequence, whose header and line breaks are no part of its text."""

import re
from collections.abc import Iterable, Iterator

from logprobe.io.names import FASTA_SUFFIXES
from logprobe.io.options import ReadOptions
from logprobe.io.record import Layout, Record, Records, too_long
from logprobe.io.sources import Source
from logprobe.io.streams import decoding_fault, line_encoding, read_lines

HEADER = ("id", "description", "text")

_RESIDUES = re.compile(rb"[A-Z*-]+|(?i:[ACGTUN-]+)")
_SHORTEST_LINE = 8  # of a file that only its content shows to be FASTA


def is_fasta(head: bytes, suffix: str) -> bool:
    """A quotation in a mail begins with ">" too, but words follow it."""
    if not head.lstrip().startswith(b">"):
        return False
    lines = [line for line in map(bytes.strip, head.splitlines()) if line and not line.startswith(b">")]
    are_sequences = all(map(_RESIDUES.fullmatch, lines)) and max(map(len, lines), default=0) >= _SHORTEST_LINE
    return suffix in FASTA_SUFFIXES or are_sequences


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    encoding = line_encoding(layout.encoding)
    for record in _entries(read_lines(source, layout, reading), reading.max_bytes):
        try:
            title, *lines = record.raw.decode(encoding).strip().splitlines() or [""]
        except UnicodeDecodeError as error:
            record.fault = record.fault or decoding_fault(error, encoding)
        else:
            name, _, description = title.removeprefix(">").strip().partition(" ")
            sequence = "".join("".join(line.split()) for line in lines if not line.startswith(";"))
            record.cells = [name, description.strip(), sequence]
        yield record


def _entries(lines: Iterable[Record], max_bytes: int | None) -> Iterator[Record]:
    """Yield each header joined with the lines below it. Of an oversized entry only the beginning is held."""
    entry = None
    parts: list[bytes] = []
    for line in lines:
        if entry is None and not (line.fault or line.raw.strip()):
            continue
        if entry is None or line.raw.startswith(b">"):
            if entry is not None:
                yield _joined(entry, parts, max_bytes)
            entry = Record(line.offset, line.line, 0, b"")
            parts = []
        if not too_long(entry.size, max_bytes):
            parts.append(line.raw)
        entry.size += line.size
        entry.fault = entry.fault or line.fault
    if entry is not None:
        yield _joined(entry, parts, max_bytes)


def _joined(entry: Record, parts: list[bytes], max_bytes: int | None) -> Record:
    return Record(entry.offset, entry.line, entry.size, b"".join(parts), too_long(entry.size, max_bytes) or entry.fault)
