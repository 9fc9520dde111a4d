"""Marks in a stimulus that were meant for a reader, or for another program, and that the model would see."""

import regex

BLANK = "a blank such as ____ is scored as part of the context, which should end where the blank begins. Remove it."
_STAR = "a leading * or ? is scored as part of the text. If it marks a judgement, remove it."
_BACKSLASH = "a backslash is scored as part of the text. If it is left over from an escape, as in \\', remove it."

_BLANK = regex.compile(r"(?<!\w)_{2,}(?!\w)|(?<=\w)_{3,}\W*\Z")
_SHORT_BLANK = regex.compile(r"(?<!\S)_(?!\w)")
_JUDGED = regex.compile(r"\s*[*?]{1,3} ?[\p{L}\"“'‘][^*\t]+\Z")
_STRAY_BACKSLASH = regex.compile(r"(?<!\\)\\(?=['\"’]|\Z)|(?<![\\\S])\\ |(?<=\p{L}{2})\\ ")
_LONGEST_STIMULUS = 400  # characters. In a document, all of these marks are at home.


def rows_with_marks(cells: list[str], region_marker: str | None, are_lines: bool) -> dict[str, list[int]]:
    """The rows that deserve each note. Among the lines of a text file, a mark and a space begin an item of a list."""
    judged = []
    escaped = []
    for row, cell in enumerate(cells):
        if "\\" in cell and _is_stimulus(cell) and region_marker != "\\" and _STRAY_BACKSLASH.search(cell):
            escaped.append(row)
        if cell.lstrip()[:1] in ("*", "?") and _is_stimulus(cell) and _JUDGED.match(cell):
            is_marker = region_marker is not None and cell.lstrip().startswith(region_marker)
            if not is_marker and not (are_lines and cell.lstrip().startswith(("* ", "? "))):
                judged.append(row)
    return {_STAR: judged, _BACKSLASH: escaped}


def texts_with_blanks(contexts: list[str]) -> list[int]:
    """A single underscore is a blank if most contexts have one. After a blank, "Answer:" asks to fill it."""
    lines = {number: each.rstrip().rpartition("\n")[2] for number, each in enumerate(contexts) if "_" in each}
    ends = {number: line[-_LONGEST_STIMULUS:] for number, line in lines.items() if not line.endswith(":")}
    short = [number for number, end in ends.items() if _SHORT_BLANK.search(end)]
    if len(short) > len(contexts) / 2:
        return short
    return [number for number, end in ends.items() if _BLANK.search(end)]


def _is_stimulus(cell: str) -> bool:
    return len(cell) <= _LONGEST_STIMULUS and "\n" not in cell.strip()
