"""A record as it was read, and the layout in which a file holds its records."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from logprobe.core.errors import LogprobeError, LogprobeWarning, Place
from logprobe.io import limits

Format = Literal["text", "csv", "jsonl", "json", "parquet", "arrow", "workbook", "fasta", "wet"]


@dataclass(frozen=True)
class Layout:
    """The way in which one file holds its records. With the layout, reading can begin at any of them."""

    format: Format
    compression: str | None = None
    encoding: str = "utf-8"
    newline: str | None = None  # by default LF, CRLF and CR all end a line
    offset: int = 0  # of the first record: unpacked bytes in a file of lines, else rows
    line: int = 1  # on which it begins
    header: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()  # the columns for which we made a name up
    delimiter: str | None = None
    quoted: bool = False
    escaped: bool = False  # a backslash comes before a quote in a cell, as R writes it
    padded: bool = False  # a space follows each delimiter
    quoted_columns: tuple[str, ...] = ()  # every string there has quotes, so a bare NA is none
    sheet: str | None = None
    notes: tuple[LogprobeWarning, ...] = field(default=(), compare=False)  # on guesses that the user should know of

    def with_note(self, wording: str, **fields: Any) -> "Layout":
        return replace(self, notes=(*self.notes, LogprobeWarning(wording, **fields)))

    @property
    def in_batches(self) -> bool:
        """Say whether a record's cells are one of Arrow's batches and a row in it."""
        return self.format in ("parquet", "arrow")

    @property
    def has_cells(self) -> bool:
        """Say whether the file was typed into a grid, where whitespace at a cell's edge can't be seen."""
        return self.format in ("csv", "workbook")


class Fault(NamedTuple):
    """The reason why a record can't be read, and what the user can do about it."""

    reason: str
    fix: str

    def at(self, place: Place, kind: str = "bad record", option: str | None = None) -> LogprobeError:
        """Return the error that reports this fault at a place in a file."""
        why = f"{self.reason}. {self.fix}".replace("{", "{{").replace("}", "}}")
        wording = "{place.source}, {place.unit} {place.number:,}: " + why
        return LogprobeError(wording, kind=kind, place=place, option=option)


class Damage(Fault):
    """A fault of the file and not of one record, so that other records are lost with it."""


class Doubt(NamedTuple):
    """A finding about a cell, which matters if its column is scored. An ambiguous cell can be scored as it is typed."""

    column: str
    message: str
    effect: Literal["missing", "ambiguous", "fault"]


@dataclass(slots=True)  # not frozen, which would slow every line down
class Record:
    """A line, a row or a JSON object, as a file holds it. A record that can't be read has a fault."""

    offset: int
    line: int | None  # or a sheet's row. None if the record is known by its number alone.
    size: int
    raw: bytes  # as it stands in the file, with its line end. Of an oversized record, only the beginning.
    fault: Fault | None = None
    cells: Any = None  # a list under the layout's header; a dict of JSON; or Arrow's batch and the row in it
    doubts: tuple[Doubt, ...] = ()


Records = Generator[Record, None, None]

CHECK_THE_FILE = "Check that the file is whole."


def too_long(size: int, max_bytes: int | None) -> Fault | None:
    """Return the fault of a record that is larger than the user allows, or than may ever be held."""
    if max_bytes is not None and size > max_bytes:
        return Fault(f"the record has {size:,} bytes, and max_bytes is {max_bytes:,}", "Raise max_bytes=.")
    if size > limits.MAX_UNPACKED_BYTES:
        limit = f"{limits.MAX_UNPACKED_BYTES / 1e6:,.0f} MB"
        return Fault(f"the record is over the limit for what is read whole, {limit}", "Break it up.")
    return None


def and_more(n_places: int) -> str:
    """Return the words that follow the first of so many places in a message."""
    return f" and {n_places - 1:,} more" * (n_places > 1)
