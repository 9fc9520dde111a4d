"""A cell as text, and what the user should hear about the cells that are scored. Every verb judges them here."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from logprobe.files.record import Doubt, Fault, Place

EDGE_SPACE = (
    "a space at the edge of the cell is scored as it was typed. It changes the tokens, so remove it if it is a slip."
)
_MOST_PLACES = 10


class NotText(Exception):
    """Its message says what the cell holds."""


def text_of(cell: Any) -> str:
    """A missing cell is empty, and a number reads as it was typed."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise NotText("holds bytes that are not valid UTF-8") from None
    if isinstance(cell, list | dict | np.ndarray):
        raise NotText(f"holds a {type(cell).__name__}, not a string")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) else str(cell)


def has_edge_space(text: str, in_grid: bool) -> bool:
    """Outside a grid of cells, as in JSON, a document may well end with a line break."""
    core = text.strip()
    return bool(core) and core != (text if in_grid else text.strip("\r\n"))


def stored_number(column: Any) -> Doubt:
    return Doubt(
        column,
        "a number or a date is scored as it is stored, such as 0.5 for 50%. "
        "If the sheet shows it otherwise, format the column as text and type it again.",
    )


def fault_of(doubt: Doubt) -> Fault:
    return Fault(f"in {doubt.column!r}, {doubt.message}", "Format the cell as text, and type it again.")


@dataclass
class Notes:
    """One note for each kind of doubt, however many cells raise it."""

    counts: dict[Doubt, int] = field(default_factory=dict)
    places: dict[Doubt, list[Place]] = field(default_factory=dict)  # the first few

    def add(self, doubt: Doubt, places: list[Place], count: int | None = None) -> None:
        self.counts[doubt] = self.counts.get(doubt, 0) + (count or len(places))
        known = self.places.setdefault(doubt, [])
        known += places[: _MOST_PLACES - len(known)]

    def merge(self, other: "Notes") -> None:
        for doubt, count in other.counts.items():
            self.add(doubt, other.places[doubt], count)

    def sentences(self) -> list[str]:
        return [f"{self._where(doubt)}, column {doubt.column!r}: {doubt.message}" for doubt in self.counts]

    def _where(self, doubt: Doubt) -> str:
        file, unit, _ = self.places[doubt][0]
        numbers = [str(place.number) for place in self.places[doubt] if place.file == file]
        listed = f"{file}, {unit}{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        more = self.counts[doubt] - len(numbers)
        return f"{listed} and {more:,} more" if more else listed
