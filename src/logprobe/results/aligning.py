"""The versions of a study's item, laid one above the other: by region, or else word by word."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from logprobe.results.base import Result
from logprobe.results.display import report
from logprobe.results.runs import surprisal_of

MOST_WORDS = 60  # of a text that is lined up word by word
_CONTEXT_SHOWN = 160  # characters, from its end

Cell = tuple[str, float]  # a text and its bits


class Aligner:
    """The cells of a run's texts, which it looks up an item at a time."""

    def __init__(self, scores: Result, units: pd.DataFrame) -> None:
        """`units` has a row for each region or whole text, as in `Observations`."""
        self._has_regions = "regions" in scores.tables
        self._totals = units.groupby("text_id").bits.sum(min_count=1).to_dict()
        contexts = scores.tables.get("contexts")
        self.contexts = {} if contexts is None else contexts.groupby("text_id").context.first().to_dict()
        if not self._has_regions:
            words = scores.tables["words"]
            names = {"word_index": "region", "word": "piece", surprisal_of(scores.settings).column: "bits"}
            units = words[words.word_index < MOST_WORDS].rename(columns=names)
        self._rows = units.groupby("text_id").indices
        self._columns = [units[name].to_numpy() for name in ("region", "piece", "bits")]

    def align(self, versions: Mapping[int, str], labels: Mapping[Any, str], marked: Collection[Any]) -> report.Part:
        """Return the texts that `versions` names by their text_id. `labels` and `marked` are by region."""
        texts = list(map(self._cells, versions))
        heads = []
        if self._has_regions:
            regions = sorted({region for cells in texts for region in cells})
            heads = [(labels.get(region, ""), region in marked) for region in regions]
            rows = [list(map(cells.get, regions)) for cells in texts]
        else:
            rows = _pad_middles([list(cells.values()) for cells in texts])
        lines = [
            (label, _end_of(self.contexts.get(text, "")), row, self._totals[text])
            for (text, label), row in zip(versions.items(), rows, strict=True)
        ]
        return report.aligned(heads, lines)

    def _cells(self, text: int) -> dict[Any, Cell]:
        region, piece, bits = self._columns
        return {region[i]: (piece[i], bits[i]) for i in self._rows.get(text, ())}


def _end_of(context: str) -> str:
    if len(context) <= _CONTEXT_SHOWN:
        return context
    return "…" + context[-_CONTEXT_SHOWN:].split(" ", 1)[-1]


def _pad_middles(rows: list[list[Cell]]) -> list[list[Cell | None]]:
    """Pad the shorter texts before the words with which all end, so that those stand in the same columns."""
    n_shared = 0
    for cells in zip(*map(reversed, rows), strict=False):
        if len({word for word, _ in cells}) > 1:
            break
        n_shared += 1
    width = max(map(len, rows))
    return [[*row[: len(row) - n_shared], *[None] * (width - len(row)), *row[len(row) - n_shared :]] for row in rows]
