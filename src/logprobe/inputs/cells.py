"""A cell as the text that was meant. Every verb reads cells through this module."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from logprobe.io.record import Doubt, Fault, Place

LONGEST_STIMULUS = 400  # characters
_MOST_PLACES = 10
_LINE_END = re.compile(r"\r\n?")
_ESCAPED_APOSTROPHE = re.compile(r"(?<=\w)\\(?='(?:s|t|d|m|re|ve|ll)\b)")
_CODE = re.compile(r"""(?<!\w)(?<!\\)['"].*\\'|[=(){};]""")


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


def is_stimulus(text: str) -> bool:
    """Whether a text is as short as an experiment's are. In a document, marks of all kinds are at home."""
    return len(text) <= LONGEST_STIMULUS and "\n" not in text.strip()


def file_text(text: str) -> str:
    """Return what a text file holds, with universal newlines, and without the line breaks at its end."""
    return _with_line_feeds(text).rstrip("\n")


def cell_text(text: str) -> str:
    """Return what was typed into a cell of a grid, trimmed. A backslash in "John\\'s" is left from an export."""
    text = _with_line_feeds(text.strip())
    if "\\'" in text and is_stimulus(text) and not _CODE.search(text):
        return _ESCAPED_APOSTROPHE.sub("", text)
    return text


def _with_line_feeds(text: str) -> str:
    return _LINE_END.sub("\n", text) if "\r" in text else text


def fault_of(doubt: Doubt) -> Fault:
    fix = "Format the cell as text, and type it again."
    if doubt.effect == "ambiguous":
        fix += " To score the value that is stored, give as_typed=True."
    return Fault(f"in {doubt.column!r}, {doubt.message}", fix)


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
