"""The model of a corpus run. Each process loads it once, and keeps it from one shard to the next."""

import os
import secrets
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, cast

import pandas as pd

from logprobe.analyses.additions import measures_for, record_of
from logprobe.core.errors import LogprobeError, Place, gathering_notes
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.manifest import Manifest, RunSettings
from logprobe.corpus.options import ContextOptions
from logprobe.corpus.records import ParsedRecord, context_names, to_documents
from logprobe.engine.identity import digest_of
from logprobe.engine.loading import device_of_worker, load_with_reference
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Model
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.chat_template import RefusedConversation
from logprobe.inputs.tokens.processors import Processor
from logprobe.io.media import Media
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.driver import score_batches, score_documents
from logprobe.scoring.job import tokenize
from logprobe.scoring.options import AdditionOptions
from logprobe.scoring.tabulating import ScoredBatch

_GREETING = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]


@dataclass(frozen=True)
class ScorerConfig:
    """How any process gets the run's model, and scores with it."""

    model: LoadOptions | Model
    options: ScoringOptions
    contexts: ContextOptions = field(default_factory=ContextOptions)
    additions: AdditionOptions = field(default_factory=AdditionOptions)  # whose reference is like `model`
    tokens: bool = False  # keep the score of every token
    spread_gpus: bool = False  # give each worker a GPU in turn
    # It is new each time, so that a worker that outlives a run never uses that run's model for the next.
    id: str = field(default_factory=lambda: secrets.token_hex(8))


@dataclass(frozen=True)
class Description:
    """What a model and the options come to, which is known before any document is scored."""

    model: dict[str, Any]
    versions: dict[str, str]
    columns: list[str]  # of scores
    text_settings: RunSettings
    chat_settings: RunSettings  # some defaults differ if there are conversations
    why_no_chat: LogprobeError | None
    why_no_texts: LogprobeError | None  # the model needs an image or a recording, and no column has them


class Scorer:
    """The loaded model and reference, with their measures."""

    def __init__(self, config: ScorerConfig) -> None:
        self.config = config
        models: list[Any] = [config.model, config.additions.reference]
        if config.spread_gpus and isinstance(config.model, LoadOptions):
            from distributed import get_worker

            number = int(get_worker().name)  # a local worker's name is its number
            device = device_of_worker(config.model.model, number, config.model.device)
            models = [each and each.replace(device=device) for each in models]
        self.backend, self.reference = load_with_reference(*models)
        self._measures = measures_for(config.additions, self.reference)

    def score(self, batches: Iterable[list[ParsedRecord]]) -> Generator[ScoredBatch, None, None]:
        """Yield the scores of each batch. The next is read and tokenized while the model runs."""
        documents = map(self._documents, batches)
        options, texts_only = self.config.options, not self.config.tokens
        return score_batches(
            self.backend, documents, options, self._measures, overlap=True, skip_refused=True, texts_only=texts_only
        )

    @cached_property
    def description(self) -> Description:
        """Find the settings and the columns by scoring an empty text."""
        config = self.config
        identity = self.backend.identity(afresh=True)
        empty = ParsedRecord("", {}, 0, contexts=("",) * len(context_names(config.contexts)))
        scores = score_documents(self.backend, self._documents([empty]), config.options, self._measures, quiet=True)
        used = scores.settings
        for kind, _ in config.contexts.media_columns:  # so that a wrong one is not every record's fault
            blank = Media(kind, None, language=config.contexts.language if kind == "audio" else None)
            cast(Processor, self.backend.with_media().processor).check((blank,), Place("document", 0))
        model = {"name": self.backend.name} | {key: used[key] for key in ("revision", "kind", "dtype")}
        reference = used.get("reference_identity")
        settings = RunSettings(
            **{name: used[name] for name in (*ScoringOptions.model_fields, "bias", "bias_source", "bias_scale")},
            **dict(config.contexts),
            **record_of(config.additions),
            reference=reference and digest_of([reference["weights"], reference["tokenizer"]])[:16],
            tokens=config.tokens,
        )
        try:
            chat_settings, why_no_chat = settings.replace(chat=True, **self._chat_defaults()), None
        except LogprobeError as error:
            chat_settings, why_no_chat = settings, error
        if "repetition" in scores.texts:
            wording = "A corpus has a column 'repetition' already. Give your measure another name."
            raise LogprobeError(wording, kind="bad value", option="measures")
        columns = [*scores.texts.columns.drop(["text_id", "text"]), "repetition"]
        model |= asdict(identity) | self._how_to_load()
        processor = None if config.contexts.media_columns else self.backend.processor
        why_no_texts = processor.lack_of_media() if processor else None
        return Description(model, used["versions"], columns, settings, chat_settings, why_no_chat, why_no_texts)

    def _documents(self, records: list[ParsedRecord]) -> Documents:
        contexts = self.config.contexts
        if self.config.additions.needs_context and contexts.context is None and not context_names(contexts):
            contexts = contexts.replace(context="")  # for the texts among conversations
        return to_documents(records, contexts)

    def _chat_defaults(self) -> dict[str, Any]:
        """Return the defaults that differ for conversations, or raise the reason why none can be scored."""
        with gathering_notes():
            nothing = Documents([], conversations=[], media=[] if self.config.contexts.media_columns else None)
            settings = tokenize(self.backend, nothing, self.config.options).settings
            messages = _GREETING if self.backend.processor is None else []  # an answer would need its medium
            greeting = self._documents([ParsedRecord("", {}, 0, Conversation(messages))])
            with suppress(RefusedConversation):
                job = tokenize(self.backend, greeting, self.config.options)
                for measure in self._measures:
                    job = measure.prepare(job)
        return {"eos": settings.eos, "window": settings.window, "stride": settings.stride}

    def _how_to_load(self) -> dict[str, Any]:
        if not isinstance(options := self.config.model, LoadOptions):
            return {"source": self.backend.source, "loading": {}}
        given = {name: getattr(options, name) for name in ("tokenizer", "context_length", "dtype")}
        loading = {name: value for name, value in given.items() if isinstance(value, str | int)}
        return {"source": options.model, "loading": loading}


_scorers: dict[str, Scorer] = {}
_lock = threading.Lock()


@contextmanager
def scorer_for(config: ScorerConfig) -> Iterator[Scorer]:
    """Yield this process's scorer. Threads take turns with it, since each uses every core or the whole GPU."""
    with _lock:
        if config.id not in _scorers:
            _scorers.clear()
            _scorers[config.id] = Scorer(config)
        yield _scorers[config.id]


def describe_on(cluster: Cluster, config: ScorerConfig) -> Description:
    """Return the model's description. Every worker is asked, so that all load the model at the same time."""
    return [description for _, description in cluster.map(_describe, [config] * max(1, cluster.n_workers))].pop()


def _describe(config: ScorerConfig) -> Description:
    with scorer_for(config) as scorer:
        return scorer.description


def free_scorer(config_id: str) -> None:
    """Free the model. A shard that is still being scored keeps it until it ends."""
    _scorers.pop(config_id, None)


def score_tokens_again(manifest: Manifest, texts: list[str], model: Any, trust_remote_code: bool) -> pd.DataFrame:
    """Return the token table of some texts under a finished run's model. `model` says where that is now."""
    used = manifest.model
    loading = used.get("loading", {"dtype": used["dtype"]}) | {"revision": None if model else used["revision"]}
    if not (model := model or used.get("source", used["name"])):
        raise LogprobeError("{name} was scored from memory.", kind="model not stored", name=used["name"])
    if isinstance(model, str | os.PathLike):
        model = LoadOptions(model=os.fspath(model), trust_remote_code=trust_remote_code, **loading)
    scorer = Scorer(ScorerConfig(model, manifest.settings.part(ScoringOptions)))
    if changes := manifest.changes_in(scorer.description.model):
        raise LogprobeError("Since the corpus was scored, {change}.", kind="model changed", change=changes[0])
    return score_documents(scorer.backend, Documents(texts), scorer.config.options, quiet=True).tokens
