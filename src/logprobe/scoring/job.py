"""The one pipeline: texts → tokens → plan → back end → `Scores`. Every verb and the viewer take these steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Ints, selecting
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.wording import plural
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, OutputLevel, ProgressCallback
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Encoded, count_unknown, strip_special_tokens
from logprobe.inputs.tokens.tokenizing import Tokenized, check_markers, choose_start_ids
from logprobe.inputs.tokens.turns import check_has_turns
from logprobe.results.display.terminal import progress_bar
from logprobe.results.lines import first_text
from logprobe.results.rows import check_positions, user_tables
from logprobe.results.scores import Scores
from logprobe.results.summary import Sampling
from logprobe.results.tables import Outline, ScoredTokens, build_tables, outline_of
from logprobe.scoring.contexts import context_table
from logprobe.scoring.meanwhile import meanwhile
from logprobe.scoring.objectives.kinds import for_length, objective_for, sees_ahead
from logprobe.scoring.objectives.objective import Objective
from logprobe.scoring.options import Options
from logprobe.scoring.readings import check_ids, score_tokens, with_ends
from logprobe.scoring.settings import settings_of, template_settings
from logprobe.scoring.turns import turn_table

Tables = dict[str, pd.DataFrame]
Summary = dict[str, Any]


class Measure(ABC):
    """Something that is added to a job's scores."""

    option: ClassVar[str]  # by which the user asks for it
    needs: ClassVar[OutputLevel] = "target"
    needs_every_token: ClassVar[bool] = True

    def check(self, job: "Job") -> None:
        """Refuse, before the model runs, what would fail after."""
        job.backend.require(self.option, self.needs)
        if self.needs_every_token and job.objective.sampling != "none":
            raise LogprobeError(
                f"{self.option} needs every token scored. Leave out mask_probability and the method random."
            )

    def prepared(self, job: "Job") -> "Job":
        """The job, with whatever more it should read in its own pass, and record in its settings."""
        return job

    @abstractmethod
    def add(self, job: "Job", tables: Tables, summary: Summary, progress: bool | None) -> None:
        """Put its columns into the tables, and any pooled figures into the summary."""


@dataclass(frozen=True)
class Job:
    """Texts made ready for one model."""

    objective: Objective
    passages: Documents
    characters: Characters
    encoded: Encoded
    n_unknown: Ints
    settings: dict[str, Any]
    tokenized: Tokenized  # as the passages came from the tokenizer
    asked: Options  # before the model's defaults were filled in

    @property
    def backend(self) -> Backend:
        return self.objective.backend

    def on(self, backend: Backend, settings: dict[str, Any]) -> "Job":
        """The same job on a variant of its back end, which `settings` describe."""
        return replace(self, objective=replace(self.objective, backend=backend), settings=self.settings | settings)

    def plan(self, chosen: Bools | None = None) -> Plan:
        """By default for every token of the texts."""
        if chosen is None:
            chosen = self.encoded.own
        return self.objective.plan(self.encoded, self.passages.texts, chosen)

    def score(self, measures: Sequence[Measure] = (), progress: bool | None = False) -> Scores:
        job = self
        for measure in measures:
            measure.check(job)
            job = measure.prepared(job)
        with progress_bar("Scoring", progress) as report:
            tables, summary = job.run(report)
        for measure in measures:
            measure.add(job, tables, summary, progress)
        return job.scores(tables, summary)

    def without_context(self) -> "Job":
        """The same texts alone. Of a conversation, its turns as plain text."""
        options = replace(self.objective.options, entropy=False, rank=False, top_k=0)
        if self.passages.conversations is not None:
            options = replace(options, bos=None, eos=self.settings["eos"])
        empty = [""] * len(self.passages.texts)
        bare = replace(self.passages, leads=empty, contexts=empty, context_ids=None, conversations=None, source=None)
        return prepare(self.backend, bare, options, quiet=True)

    def run(self, report: ProgressCallback) -> tuple[Tables, Summary]:
        read = partial(score_tokens, self.objective, self.encoded, self.passages.texts, report)
        tokens, outline = meanwhile(read, self.outline)
        return self.tables(tokens, outline)

    def outline(self) -> Outline:
        encoded = self.encoded
        if self.objective.options.eos:
            encoded, _ = with_ends(self.backend, encoded, self.passages.texts)
        own = selecting(encoded.own)
        return outline_of(self.characters, encoded.text[own], encoded.start[own], encoded.end[own], self.passages.parts)

    def tables(
        self, tokens: ScoredTokens, outline: Outline, sampling: Sampling | None = None
    ) -> tuple[Tables, Summary]:
        method = self.settings["method"]
        return build_tables(outline, tokens, self.n_unknown, method, sampling or self.objective.sampling)

    def scores(self, tables: Tables, summary: Summary) -> Scores:
        if (turns := self.tokenized.turns) is not None:
            tables["turns"] = turn_table(turns, self.characters, tables["tokens"])
        if (contexts := context_table(self.backend.vocabulary, self.passages, turns)) is not None:
            tables["contexts"] = contexts
        if (source := self.passages.source) is not None:
            if len(names := source.roles.column) > 1:
                tables["texts"].insert(1, "column", [str(names[i]) for i in source.column])
            parts = tables.pop("parts", None)
            tables |= user_tables(source, tables["texts"], tables["words"], parts)
        return Scores(tables, summary, self.settings)


def prepare(backend: Backend, passages: Documents, options: Options, quiet: bool = False) -> Job:
    """`quiet` leaves it to the caller to tell of unknown tokens, typed markers and the like."""
    if not quiet:
        check_markers(backend.vocabulary, passages, backend.name, options.markers)
    is_chat = passages.conversations is not None
    if options.eos is None and is_chat:
        options = replace(options, eos=can_end(backend))
    asked = options
    backend = backend.starting_with(choose_start_ids(backend.vocabulary, passages, options.markers))
    objective = objective_for(backend, options, passages.has_context)
    options = objective.options
    for option, insight in objective.wanted.needs.items():
        backend.require(option, insight)
    settings = settings_of(objective) | passages.settings | {"chat": is_chat}
    if is_chat:
        _check_chat(objective)
    if passages.conversations is not None and not quiet:
        check_has_turns(passages.conversations)
    tokens = objective.tokenized(passages)
    passages = replace(passages, texts=tokens.texts)
    encoded = tokens.encoded
    n_unknown = checked_tokens(backend, encoded, tokens.characters, quiet)
    if passages.has_context:
        objective = for_length(objective, int(np.diff(encoded.sequences).max(initial=0)))
    if is_chat:  # the template has decided on the start tokens, and supplied the end tokens
        objective = replace(objective, options=replace(options, bos=tokens.bos, eos=False))
        settings |= {"bos": tokens.bos, **objective.settings(), **template_settings(backend)}
    elif options.markers or passages.ids is not None:
        encoded = strip_special_tokens(encoded, *objective.added)
    encoded, of_words = objective.with_words(encoded, tokens.characters, passages.parts)
    if passages.source is not None:
        check_positions(passages.source, tokens.characters)
    if not quiet:
        for note in tokens.notes + _on_cut_contexts(objective, encoded):
            warn(note)
        settings["share_lost"] = backend.vocabulary.share_lost(tokens.texts)
    settings["first_text"] = _first_text(backend, passages, tokens)
    return Job(objective, passages, tokens.characters, encoded, n_unknown, settings | of_words, tokens, asked)


def can_end(backend: Backend) -> bool:
    """Whether the model gives a probability to the end of a text."""
    return not sees_ahead(backend) and backend.vocabulary.eos_id is not None


def _first_text(backend: Backend, passages: Documents, tokens: Tokenized) -> str | None:
    context = "".join((passages.leads or [])[:1])
    if tokens.turns is not None and 0 in tokens.turns.text[:1]:
        context = tokens.turns.context[0]
    elif passages.context_ids:
        context = backend.vocabulary.decode(passages.context_ids[:1])[0]
    return first_text(context, tokens.texts[0]) if tokens.texts else None


def cut_contexts(objective: Objective, encoded: Encoded) -> Ints:
    """The texts that don't fit into one window with their context."""
    first = encoded.sequences[:-1][objective.overflows(encoded)]
    first = first[first < len(encoded.own)]
    return np.unique(encoded.text[first[~encoded.own[first]]])


def _on_cut_contexts(objective: Objective, encoded: Encoded) -> list[str]:
    if not len(cut := cut_contexts(objective, encoded)):
        return []
    return [
        f"The context is cut for {plural(len(cut), 'text')} (the first is text {cut[0]}), because a window holds "
        f"{objective.window:,} tokens. It loses its start."
    ]


def checked_tokens(backend: Backend, encoded: Encoded, characters: Characters, quiet: bool = False) -> Ints:
    """Refuse tokens that the model lacks, and count and warn of the text that the tokenizer has none for."""
    check_ids(backend, encoded)
    n_unknown = count_unknown(encoded, backend.vocabulary, characters)
    if len(affected := np.flatnonzero(n_unknown)) and not quiet:
        warn(
            f"The tokenizer of {backend.name} has no token for parts of {plural(len(affected), 'text')} (the first is "
            f"text {affected[0]}). It drops them or puts its unknown token there, which makes scores too good. "
            "The column n_unknown counts them."
        )
    return n_unknown


def _check_chat(objective: Objective) -> None:
    has_start = bool(objective.backend.vocabulary.start_ids)
    if objective.sees_ahead or objective.options.word_boundary or objective.options.bos != has_start:
        raise LogprobeError("A conversation needs a causal chat model, with bos and word_boundary left unset.")
