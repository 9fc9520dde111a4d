"""A record as it was read, the options that say how to read one, and how a file holds them."""

from dataclasses import dataclass
from typing import Any, Literal

from logprobe.text.files.plain import Split
from logprobe.text.files.table import Quoting

Format = Literal["jsonl", "csv", "text", "parquet"]


@dataclass(frozen=True)
class Reading:
    column: str
    split: Split | None
    encoding: str | None
    quoting: Quoting | None
    max_bytes: int


@dataclass(frozen=True)
class Layout:
    format: Format
    column: str  # the text column, as this file spells it
    compression: str | None = None
    newline: str = "\n"
    offset: int = 0  # where the first record begins: after any byte-order mark, title and header
    line: int = 1  # and on which line
    header: tuple[str, ...] = ()
    delimiter: str | None = None
    quoted: bool = False


@dataclass(slots=True)  # not frozen, which would slow every line down
class Record:
    offset: int  # in the unpacked file: bytes, or rows of Parquet
    line: int | None
    size: int
    raw: bytes  # as it stands in the file, with its line end. Of an oversized record, only the beginning.
    fault: str | None = None
    cells: Any = None  # of csv, the strings; of Parquet, the batch and the place in it

    @property
    def weight(self) -> int:
        """The work that it makes, in bytes. Even an empty document makes some."""
        return self.size + 16


def too_long(size: int, limit: int) -> str | None:
    return f"the record has {size:,} bytes, and max_bytes is {limit:,}" if size > limit else None
