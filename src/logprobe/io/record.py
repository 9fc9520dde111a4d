"""A record as it was read, the options that say how to read one, and how a file holds them."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from logprobe.core import errors
from logprobe.core.errors import LogprobeError
from logprobe.io import limits

Format = Literal["text", "csv", "jsonl", "json", "parquet", "arrow", "workbook", "fasta", "wet"]


@dataclass(frozen=True)
class Layout:
    """How one file holds its records. With it, reading can begin at any of them."""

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
    notes: tuple[str, ...] = ()  # on guesses that the user should know of

    @property
    def in_batches(self) -> bool:
        """Whether a record's cells are one of Arrow's batches and a row in it."""
        return self.format in ("parquet", "arrow")

    @property
    def has_cells(self) -> bool:
        """Whether it was typed into a grid, where whitespace at a cell's edge can't be seen."""
        return self.format in ("csv", "workbook")


class Place(errors.Place):
    @property
    def file(self) -> str:
        return self.source or ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, errors.Place) and vars(self) == vars(other)

    __hash__ = errors.Place.__hash__

    def __iter__(self) -> Any:
        return iter((self.source, self.unit, self.number))


class Fault(NamedTuple):
    """Why a record can't be read."""

    reason: str
    fix: str

    def at(self, place: errors.Place, kind: str = "bad record", option: str | None = None) -> LogprobeError:
        wording = "{place.source}, {place.unit} {place.number:,}: {reason}. " + self.fix.replace("{", "{{").replace(
            "}", "}}"
        )
        return LogprobeError(wording, kind=kind, place=place, option=option, reason=self.reason)


class Damage(Fault):
    """A fault of the file and not of one record, so that others are lost with it."""


class Doubt(NamedTuple):
    """Something about a cell that matters if its column is scored. An ambiguous cell can be scored as it is typed."""

    column: str
    message: str
    effect: Literal["missing", "ambiguous", "fault"]


@dataclass(slots=True)  # not frozen, which would slow every line down
class Record:
    offset: int
    line: int | None  # or a sheet's row. None if the record is known by its number alone.
    size: int
    raw: bytes  # as it stands in the file, with its line end. Of an oversized record, only the beginning.
    fault: Fault | None = None
    cells: Any = None  # a list under the layout's header; a dict of JSON; or Arrow's batch and the row in it
    doubts: tuple[Doubt, ...] = ()


Records = Generator[Record, None, None]


def too_long(size: int, max_bytes: int | None) -> Fault | None:
    """Return the fault of a record that is larger than the user allows, or than may ever be held."""
    if max_bytes is not None and size > max_bytes:
        return Fault(f"the record has {size:,} bytes, and max_bytes is {max_bytes:,}", "Raise max_bytes=.")
    if size > limits.MAX_UNPACKED_BYTES:
        limit = f"{limits.MAX_UNPACKED_BYTES / 1e6:,.0f} MB"
        return Fault(f"the record is over the limit for what is read whole, {limit}", "Break it up.")
    return None


def and_more(n_places: int) -> str:
    """What follows the first of so many places in a message."""
    return f" and {n_places - 1:,} more" * (n_places > 1)
