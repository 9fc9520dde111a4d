"""The items of an experiment in Linger: a row for each word or block that a reader is shown."""

import re

from logprobe.io.field.recognising import LINGER, LINGER_HEADER
from logprobe.io.field.rows import Rows
from logprobe.io.table import Presets, Table

_QUESTION_MARKS = ("?", "!", "*")
_BLOCK = re.compile(r"(\|?)([^\s|]+)")  # a bar parts two blocks that have no space between them


def read(text: str, name: str) -> Table:
    rows = Rows(name)
    gaps: list[str | None] = []
    seen: dict[tuple[str, ...], int] = {}
    item: dict[str, str] = {}
    first = 0  # the item's first row
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#"):
            item = _item(line, number, seen, rows)
            first = len(rows.cells)
        elif not line.startswith(_QUESTION_MARKS):
            for bar, block in _BLOCK.findall(line.removeprefix("\\")):
                word, _, tag = block.partition("@")
                position = len(rows.cells) - first + 1
                cells = {"position": position, "word": word.replace("_", " ").strip(), "tag": tag or None}
                rows.add(number, item | cells)
                gaps.append("" if bar else None)
    return rows.table(Presets(LINGER, "word", ("experiment", "item", "condition"), gaps=gaps), optional=("tag",))


def _item(line: str, number: int, seen: dict[tuple[str, ...], int], rows: Rows) -> dict[str, str]:
    header = LINGER_HEADER.fullmatch(line)
    if header is None:
        raise rows.fault(number, "this is no header of an item in Linger", "Write it as: # experiment item condition")
    if (first := seen.setdefault(header.groups(), number)) != number:
        raise rows.fault(number, f"the item has the same header as that of line {first:,}", "Rename one.")
    return dict(zip(("experiment", "item", "condition"), header.groups(), strict=True))
