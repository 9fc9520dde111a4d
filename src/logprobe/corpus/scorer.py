"""What a process keeps from one shard to the next: the model, and its place in a file."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from logprobe.corpus.manifest import Input, Piece
from logprobe.files.chunks import is_seekable
from logprobe.files.reader import records_from
from logprobe.files.record import Reading, Record
from logprobe.scores.scores import Scores
from logprobe.text.passages import passages_of

if TYPE_CHECKING:
    from logprobe.backends.model import Model
    from logprobe.scoring.job import Job


@dataclass(frozen=True)
class Recipe:
    """How any process gets the run's model, and scores with it."""

    token: str  # new each time, so that a worker that outlives a run never uses that run's model for the next
    model: "str | Model"
    loading: dict[str, Any]
    options: dict[str, Any]
    spread: bool = False  # give each worker a GPU in turn


class Scorer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._records: Generator[Record, None, None] | None = None
        self._next = ("", 0)  # the file and row that they would give next

    @cached_property
    def model(self) -> "Model":
        from logprobe.backends.torch.loading import load  # a cluster's driver and scheduler need no torch

        if not isinstance(self.recipe.model, str):
            return self.recipe.model
        loading = dict(self.recipe.loading)
        return load(self.recipe.model, device=_device(loading.pop("device"), self.recipe.spread), **loading)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The model's fingerprint, the settings with their defaults filled in, and the columns of scores."""
        from logprobe.corpus.identity import identity_of

        empty = self.score([""])
        return {
            "model": identity_of(self.model),
            "settings": {name: empty.settings[name] for name in self.recipe.options},
            "columns": list(empty.texts.columns.drop(["text_id", "text"])),
            "versions": empty.settings["versions"],
        }

    def prepare(self, texts: list[str]) -> "Job":
        from logprobe.scoring.job import prepare
        from logprobe.scoring.options import resolve

        options = resolve(self.model, **self.recipe.options)
        # Unknown tokens are reported once, for the corpus.
        return prepare(self.model, passages_of(texts, None, None), options, quiet=True)

    def score(self, texts: list[str]) -> Scores:
        job = self.prepare(texts)
        return job.scores(*job.scored(lambda done, total: None), job.settings())

    def records(self, each: Input, reading: Reading, piece: Piece) -> Iterator[Record]:
        """Some files can't be entered in the middle, so the stream is kept for a later piece of the same."""
        url, row = self._next
        self._next = ("", 0)
        is_ahead = row == piece.row or (row < piece.row and not is_seekable(each.layout))
        if self._records is None or url != each.source.url or not is_ahead:
            self.close()
            layout = replace(each.layout, offset=piece.offset, line=piece.line)
            self._records = records_from(each.source, layout, reading)
            row = piece.row
        yield from islice(self._records, piece.row - row, piece.row - row + piece.n_records)
        self._next = (each.source.url, piece.row + piece.n_records)

    def close(self) -> None:
        if self._records is not None:
            self._records.close()


_scorers: dict[str, Scorer] = {}
_turn = threading.Lock()


@contextmanager
def scorer_for(recipe: Recipe) -> Iterator[Scorer]:
    """This process's scorer. Threads take turns with it, since each uses every core or the whole GPU."""
    with _turn:
        if recipe.token not in _scorers:
            _scorers.clear()
            _scorers[recipe.token] = Scorer(recipe)
        yield _scorers[recipe.token]


def describe(recipe: Recipe) -> dict[str, Any]:
    with scorer_for(recipe) as scorer:
        return scorer.description


def forget(token: str) -> None:
    """Free the model. A shard that is still being scored keeps it until it ends."""
    _scorers.pop(token, None)


def _device(asked: str | None, spread: bool) -> str | None:
    import torch

    if not spread or asked not in (None, "cuda") or not torch.cuda.is_available():
        return asked
    from distributed import get_worker

    return f"cuda:{int(get_worker().name) % torch.cuda.device_count()}"  # a local cluster numbers its workers
