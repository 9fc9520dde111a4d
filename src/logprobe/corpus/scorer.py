"""What a process keeps from one shard to the next: the model, and its place in a file."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from logprobe.analyses.additions import Additions
from logprobe.core.errors import LogprobeError
from logprobe.corpus.contexts import Contexts
from logprobe.corpus.documents import Document
from logprobe.corpus.manifest import Input, Piece
from logprobe.corpus.repetition import Repetition, repetitions
from logprobe.engine.identity import digest_of
from logprobe.engine.loading import device_of_worker, load_with_reference
from logprobe.engine.protocol import Backend, Model
from logprobe.engine.stored import Stored
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.chat_template import RefusedConversation
from logprobe.io.options import ReadOptions
from logprobe.io.reader import records_from
from logprobe.io.record import Record
from logprobe.io.streams import is_seekable
from logprobe.results.scores import Scores
from logprobe.scoring.job import Job, Measure, Tables, prepare, takes_totals, text_totals
from logprobe.scoring.options import Options


@dataclass(frozen=True)
class Recipe:
    """How any process gets the run's model, and scores with it."""

    token: str  # new each time, so that a worker that outlives a run never uses that run's model for the next
    model: str | Model
    loading: dict[str, Any]
    options: Options
    contexts: Contexts = field(default_factory=Contexts)
    additions: Additions = field(default_factory=Additions)
    reference: str | Model | None = None
    spread: bool = False  # give each worker a GPU in turn
    is_released: bool = False  # the run is in version 1 of the format, which has digests of its own


class Scorer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._records: Generator[Record, None, None] | None = None
        self._next = ("", 0)  # the file and row that they would give next

    @property
    def backend(self) -> Backend:
        return self.backends[0]

    @cached_property
    def backends(self) -> tuple[Backend, Backend | None]:
        """The model and any reference, which has its own tokenizer and length."""
        recipe = self.recipe
        options = dict(recipe.loading)
        if recipe.spread:
            from distributed import get_worker

            number = int(get_worker().name)  # a local one has a number
            options["device"] = device_of_worker(str(recipe.model), number, options["device"])
        model = Stored(recipe.model, **options) if isinstance(recipe.model, str) else recipe.model
        options |= {"revision": None, "tokenizer": None, "context_length": None}
        reference = Stored(recipe.reference, **options) if isinstance(recipe.reference, str) else recipe.reference
        return load_with_reference(model, reference)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The model's identity, the options with their defaults filled in, and the columns of scores."""
        identity = self.backend.identity(afresh=True)
        if self.recipe.is_released:
            identity = self.backend.released_identity("corpus")
        empty = self.score(self.prepare([""]))
        model = {"name": self.backend.name} | {key: empty.settings[key] for key in ("revision", "kind", "dtype")}
        return {
            "model": model | asdict(identity) | {"source": self._source, "loading": self._loading},
            "settings": asdict(Options.among(empty.settings)) | added_settings(self.recipe, empty.settings),
            "columns": list(empty.texts.columns.drop(["text_id", "text"])),
            "versions": empty.settings["versions"],
        } | self._about_chats()

    def _about_chats(self) -> dict[str, Any]:
        """Return the defaults that differ for conversations, or why none can be scored with this model and options."""
        try:
            job = prepare(self.backend, Documents([], None, {}, conversations=[]), self.recipe.options, quiet=True)
            for_chats = {name: job.settings[name] for name in ("eos", "window", "stride")}
            messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
            with suppress(RefusedConversation):
                self.prepare_documents([Document("", {}, 0, Conversation(messages))])
        except LogprobeError as error:
            return {"for_chats": {}, "why_no_chat": str(error)}
        return {"for_chats": for_chats, "why_no_chat": None}

    @property
    def _source(self) -> str | None:
        return self.recipe.model if isinstance(self.recipe.model, str) else self.backend.source

    @property
    def _loading(self) -> dict[str, Any]:
        """What else it takes to load the model again."""
        given = {name: self.recipe.loading.get(name) for name in ("tokenizer", "context_length", "dtype")}
        return {name: value for name, value in given.items() if isinstance(value, str | int)}

    def prepare(self, texts: list[str]) -> Job:
        """With empty cells for any context."""
        cells = ("",) * len(self.recipe.contexts.names)
        return self.prepare_documents([Document(text, {}, 0, contexts=cells) for text in texts])

    def prepare_documents(self, documents: list[Document]) -> Job:
        """What `score` would note is counted, and reported once for the corpus."""
        additions = self.recipe.additions
        passages = self.recipe.contexts.passages(documents, always=additions.needs_context)
        return additions.applied(prepare(self.backend, passages, self.recipe.options, quiet=True))

    def score(self, job: Job) -> Scores:
        return job.score([Repetition(), *self._measures])

    def tables(self, job: Job, with_tokens: bool) -> Tables:
        """The texts, and the tokens unless they can be done without."""
        if takes_totals(job) and not (with_tokens or self._measures):
            return {"texts": text_totals(job).assign(repetition=repetitions(job.passages.texts))}
        scores = self.score(job)
        return {"texts": scores.texts, "tokens": scores.tokens}

    @property
    def _measures(self) -> list[Measure]:
        return self.recipe.additions.measures(self.backends[1])

    def records(self, each: Input, reading: ReadOptions, piece: Piece) -> Iterator[Record]:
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


def added_settings(recipe: Recipe, scored: dict[str, Any]) -> dict[str, Any]:
    """Those beyond the options of scoring. `scored` are the settings of some scores by the recipe."""
    of_models = {name: scored.get(name) for name in ("bias", "bias_source")} | {
        "bias_scale": scored.get("bias_scale", 1.0)
    }
    reference = scored.get("reference_identity")
    of_models["reference"] = reference and digest_of([reference["weights"], reference["tokenizer"]])[:16]
    return asdict(recipe.contexts) | recipe.additions.record() | of_models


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
