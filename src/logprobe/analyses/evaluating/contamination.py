"""Whether a model was trained on data like a task's, by CoDeC (arXiv 2510.27055).

Text that a model never saw gains from an example of its kind before it. Text that it has learned mostly loses.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.evaluating.tasks import FEWEST_ITEMS, Figure, Task
from logprobe.core.statistics import wilson
from logprobe.engine.protocol import Model, backend_of
from logprobe.inputs.documents import documents_after
from logprobe.results.base import Result
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.driver import score_documents

METRIC = "contamination"
THRESHOLD = 0.7
FLAGGED = "trained on such data"

_LEFT_OUT = 10  # of an item's first tokens, which any text before it disturbs
_MOST_ITEMS, _ENOUGH_ITEMS = 500, 100
_PIECE = re.compile(r"(?s)\S.{0,599}(?!\S)|\S{600}")  # up to 600 characters, without cutting a word if it can


@dataclass(frozen=True, eq=False)
class Contamination(Task):
    """The test of another task's items. Only a causal model gets a figure."""

    tested: Task

    @classmethod
    def of(cls, task: Task) -> "Contamination":
        return cls(task.name, METRIC, None, None, False, task)

    @property
    def metrics(self) -> tuple[str, ...]:
        return (METRIC,)

    @cached_property
    def items(self) -> list[str]:
        """A fixed random sample. A long item gives its beginning, unless there are so few that each is cut up."""
        passages = [each for each in dict.fromkeys(self.tested.passages()) if each.strip()]
        if len(passages) < _ENOUGH_ITEMS:
            pieces = [piece for each in passages for piece in _PIECE.findall(each)]
        else:
            pieces = [next(_PIECE.finditer(each))[0] for each in passages]
        pieces = list(dict.fromkeys(piece.strip() for piece in pieces))
        return [pieces[i] for i in np.random.default_rng(0).permutation(len(pieces))[:_MOST_ITEMS]]

    def content(self) -> Any:
        return self.items

    def passages(self) -> list[str]:
        return self.items

    def run(self, model: Model, progress: bool | None) -> Result:
        """Score each item alone and after its neighbour in the sample, and compare the same stretch of the two."""
        items = self.items
        table = pd.DataFrame({"item": pd.array(items, "str"), "change": math.nan})
        if model.kind == "causal" and len(items) > 1:
            leads = [""] * len(items) + [f"{other}\n\n" for other in items[-1:] + items[:-1]]
            options = ScoringOptions(markers=False)
            scores = score_documents(backend_of(model), documents_after(items * 2, leads), options, progress=progress)
            tokens = scores.tokens
            by_text = tokens.groupby("text_id")
            n_left_out = np.minimum(_LEFT_OUT, (by_text.start.transform("size") + 1) // 2)
            cuts = tokens[by_text.cumcount() == n_left_out].set_index("text_id").start
            kept = tokens[tokens.start >= (tokens.text_id % len(items)).map(cuts)]
            means = kept.groupby("text_id").logprob.mean().reindex(range(len(leads))).to_numpy()
            table["change"] = means[len(items) :] - means[: len(items)]
        summary = {"n_items": int(table.change.count()), "n_fallen": int((table.change < 0).sum())}
        return Result({"table": table}, summary, {"model": model.name, "kind": model.kind})

    def figures(self, cell: Result, first: Result | None) -> Iterator[Figure]:
        n, n_fallen = cell.summary["n_items"], cell.summary["n_fallen"]
        low, high = wilson(n_fallen, n)
        if cell.settings["kind"] != "causal":
            verdict = "needs a causal model"
        elif n < FEWEST_ITEMS:
            verdict = "too few items"
        else:
            verdict = FLAGGED if low > THRESHOLD else "no sign of such training" if high < THRESHOLD else "unclear"
        yield Figure(self.name, METRIC, n_fallen / n if n else math.nan, low, high, n, verdict=verdict)
