"""What the cuts did: exact totals, and a bounded number of documents to look at."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from logprobe.corpus.filtering.rules import JUNK, Cut

MOST_PLOTTED = 20_000
_EXAMPLES, _AT_A_CUT = 3, 2
_NOTED = JUNK | {"is_duplicate": 0}  # above which a document that is kept gets a note
_TOTALS = {"documents": "sum", "words": "sum", "tokens": "sum", "lowest": "min", "highest": "max"}
_TOTALS |= dict.fromkeys(_NOTED, "sum")


@dataclass(frozen=True)
class Tally:
    cuts: list[Cut]
    totals: pd.DataFrame  # a row for each group and outcome
    plotted: pd.DataFrame  # a random sample of all documents
    shown: pd.DataFrame  # a few among which are all that `examples` and `beside` give

    def by_outcome(self) -> pd.DataFrame:
        """A row for each cut, also if it took nothing."""
        totals = self.totals.groupby("outcome").agg(_TOTALS).reindex(range(len(self.cuts)))
        counts = totals[["documents", "words", "tokens"]].fillna(0).astype(int)
        return pd.DataFrame(
            {
                "rule": [cut.name for cut in self.cuts],
                "outcome": ["kept" if cut.band else "removed" for cut in self.cuts],
                "documents": counts.documents,
                "percent": (100 * counts.documents / counts.documents.sum()).round(2),
                "words": counts.words,
                "lowest": totals.lowest,
                "highest": totals.highest,
                "tokens": counts.tokens,
            }
        )

    def junk_kept(self) -> dict[str, int]:
        """How many of the kept documents are of each kind."""
        bands = [i for i, cut in enumerate(self.cuts) if cut.band]
        kept = self.totals[self.totals.outcome.isin(bands)]
        return {kind: int(kept[kind].sum()) for kind in _NOTED}

    def examples(self, outcome: int) -> pd.DataFrame:
        return _examples(self.shown[self.shown.outcome == outcome])

    def beside(self, outcome: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The documents that this cut only just took, and those that only just passed it."""
        return _beside(self.shown, outcome, self.cuts[outcome])


def tally_of(blocks: Iterable[pd.DataFrame], cuts: list[Cut]) -> Tally:
    totals = plotted = shown = None  # which pandas leaves out of a concatenation
    for documents in blocks:
        own = documents.assign(documents=1, words=documents.n_words, lowest=documents.value, highest=documents.value)
        own = own.assign(tokens=own.n_tokens, **{kind: own[kind] > most for kind, most in _NOTED.items()})
        own = own[["group", "outcome", *_TOTALS]]
        totals = pd.concat([totals, own]).groupby(["group", "outcome"], as_index=False).agg(_TOTALS)
        plotted = pd.concat([plotted, documents], ignore_index=True).nsmallest(MOST_PLOTTED, "draw")
        pool = pd.concat([shown, documents], ignore_index=True).sort_values("draw")
        sides = [side for i, cut in enumerate(cuts) for side in _beside(pool, i, cut)]
        shown = pd.concat([_examples(pool), *sides]).drop_duplicates("text_id").sort_values("draw")
    return Tally(cuts, totals, plotted, shown)


def _examples(documents: pd.DataFrame) -> pd.DataFrame:
    return documents.groupby("outcome").head(_EXAMPLES)


def _beside(documents: pd.DataFrame, outcome: int, cut: Cut) -> tuple[pd.DataFrame, pd.DataFrame]:
    if not cut.has_sides:
        return documents[:0], documents[:0]
    taken = documents[documents.outcome == outcome]
    passed = documents[documents.outcome > outcome]
    key = "place" if cut.key == "is_over_budget" else cut.key
    if cut.takes == "below":
        return taken.nlargest(_AT_A_CUT, key), passed.nsmallest(_AT_A_CUT, key)
    return taken.nsmallest(_AT_A_CUT, key), passed.nlargest(_AT_A_CUT, key)
