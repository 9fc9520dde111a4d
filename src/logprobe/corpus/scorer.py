"""What a process keeps from one shard to the next: the model, and its place in a file."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from logprobe.backends import loading
from logprobe.backends.loading import device_of_worker
from logprobe.backends.model import Model, backend_of
from logprobe.backends.protocol import Backend
from logprobe.corpus.manifest import Input, Piece
from logprobe.corpus.repetition import Repetition
from logprobe.files.chunks import is_seekable
from logprobe.files.reader import records_from
from logprobe.files.record import Reading, Record
from logprobe.scoring.job import Job, prepare
from logprobe.scoring.options import Options
from logprobe.text.chat import Conversation
from logprobe.text.passages import passages_of

MEASURES = (Repetition(),)


@dataclass(frozen=True)
class Recipe:
    """How any process gets the run's model, and scores with it."""

    token: str  # new each time, so that a worker that outlives a run never uses that run's model for the next
    model: str | Model
    loading: dict[str, Any]
    options: Options
    spread: bool = False  # give each worker a GPU in turn
    is_released: bool = False  # the run is in version 1 of the format, which has digests of its own


class Scorer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._records: Generator[Record, None, None] | None = None
        self._next = ("", 0)  # the file and row that they would give next

    @cached_property
    def backend(self) -> Backend:
        if not isinstance(self.recipe.model, str):
            return backend_of(self.recipe.model)
        options = dict(self.recipe.loading)
        if self.recipe.spread:
            from distributed import get_worker

            number = int(get_worker().name)  # a local one has a number
            options["device"] = device_of_worker(self.recipe.model, number, options["device"])
        return backend_of(loading.load(self.recipe.model, **options))

    @cached_property
    def description(self) -> dict[str, Any]:
        """The model's identity, the options with their defaults filled in, and the columns of scores."""
        identity = self.backend.identity(afresh=True)
        if self.recipe.is_released:
            identity = self.backend.released_identity("corpus")
        empty = self.prepare([""]).score(MEASURES)
        model = {"name": self.backend.name} | {key: empty.settings[key] for key in ("revision", "kind", "dtype")}
        vocabulary = self.backend.vocabulary
        starts_otherwise = empty.settings["bos"] and vocabulary.start_ids != vocabulary.bos_else_eos
        return {
            "n_own_start_tokens": len(vocabulary.start_ids) if starts_otherwise else 0,
            "has_bos_or_eos": bool(vocabulary.bos_else_eos),
            "model": model | asdict(identity),
            "settings": asdict(Options.among(empty.settings)),
            "columns": list(empty.texts.columns.drop(["text_id", "text"])),
            "versions": empty.settings["versions"],
        }

    def prepare(self, texts: list[str]) -> Job:
        """Unknown tokens are reported once, for the corpus."""
        return prepare(self.backend, passages_of(texts, None, None), self.recipe.options, quiet=True)

    def prepare_chat(self, conversations: list[Conversation]) -> Job:
        passages = replace(passages_of([], None, None), conversations=conversations)
        return prepare(self.backend, passages, self.recipe.options, quiet=True)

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
