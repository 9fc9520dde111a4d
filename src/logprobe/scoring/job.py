"""Texts made ready for one model, and the steps from there to `Scores`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from logprobe.backends.model import Model
from logprobe.backends.torch.probe import exact_paths
from logprobe.backends.torch.shortcuts import Shortcuts
from logprobe.bias.steering import Steering
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError, warn
from logprobe.plans.plan import Plan
from logprobe.ragged import Ints, selecting
from logprobe.scores.outline import Outline, outline_of
from logprobe.scores.rows import check_positions, user_tables
from logprobe.scores.scores import Scores
from logprobe.scores.tables import ScoredTokens, build_tables
from logprobe.scoring.meanwhile import meanwhile
from logprobe.scoring.options import Options, start_token
from logprobe.scoring.settings import settings_of
from logprobe.scoring.tokens import check_ids, plan_for, score_tokens, with_ends
from logprobe.text.characters import Characters
from logprobe.text.passages import Passages
from logprobe.tokens.encoding import Encoded, count_unknown, encode
from logprobe.tokens.template import render

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Job:
    model: Model
    paths: Shortcuts
    options: Options
    passages: Passages
    characters: Characters
    encoded: Encoded
    n_unknown: Ints

    def plan(self) -> Plan:
        """For reading every token of the texts, with a reader of the caller's."""
        return plan_for(self.model, self.paths, self.encoded, self.passages.texts, self.options, self.encoded.own)

    def scored(
        self, report: Callable[[int, int], None], steering: Steering | None = None
    ) -> tuple[Tables, dict[str, Any]]:
        """The tables and the summary."""
        model, shift = (self.model, None) if steering is None else (steering.model, steering.shift)
        run = partial(score_tokens, model, self.paths, self.encoded, self.passages.texts, self._scoring, report, shift)
        return self.tables(*meanwhile(run, self.outline))

    def outline(self) -> Outline:
        encoded = with_ends(self.model, self.encoded, self.passages.texts)[0] if self._scoring.eos else self.encoded
        own = selecting(encoded.own)
        return outline_of(self.characters, encoded.text[own], encoded.start[own], encoded.end[own], self.passages.parts)

    def tables(self, tokens: ScoredTokens, outline: Outline) -> tuple[Tables, dict[str, Any]]:
        return build_tables(outline, tokens, self.n_unknown, self.options.method, self.options.sampling)

    @property
    def _scoring(self) -> Options:
        """A chat template has supplied the end tokens."""
        return self.options if self.passages.conversations is None else replace(self.options, eos=False)

    def settings(self) -> dict[str, Any]:
        chat = self.passages.conversations is not None
        return settings_of(self.model, self.options, self.paths) | self.passages.settings | {"chat": chat}

    def scores(self, tables: Tables, summary: dict[str, Any], settings: dict[str, Any]) -> Scores:
        if (source := self.passages.source) is not None:
            if len(names := source.roles.column) > 1:
                tables["texts"].insert(1, "column", [str(names[i]) for i in source.column])
            parts = tables.pop("parts", None)
            tables |= user_tables(source, tables["texts"], tables["words"], parts)
        return Scores(tables, summary, settings)


def prepare(model: Model, passages: Passages, options: Options, quiet: bool = False) -> Job:
    if passages.conversations is None:
        characters, encoded = Characters(passages.texts), encode(model._vocabulary, passages.texts, passages.leads)
    else:
        if model.kind == "masked" or options.word_boundary or options.bos != (start_token(model) is not None):
            raise LogprobeError("A conversation needs a causal chat model, with bos and word_boundary left unset.")
        chat = render(model._vocabulary, passages.conversations, model.name, end_of_turn=options.eos)
        passages, options = replace(passages, texts=chat.texts), replace(options, bos=chat.bos)
        characters, encoded = Characters(chat.texts, chat.spacers), chat.encoded
    n_unknown = checked_tokens(model, encoded, characters, quiet)
    if passages.source is not None:
        check_positions(passages.source, characters)
    return Job(model, exact_paths(model, options.window), options, passages, characters, encoded, n_unknown)


def checked_tokens(model: Model, encoded: Encoded, characters: Characters, quiet: bool = False) -> Ints:
    """Refuse tokens that the model lacks, and count and warn of the text that the tokenizer has none for."""
    check_ids(model, encoded)
    n_unknown = count_unknown(encoded, model._vocabulary, characters)
    if len(affected := np.flatnonzero(n_unknown)) and not quiet:
        warn(
            f"The tokenizer of {model.name} has no token for parts of {plural(len(affected), 'text')} (the first is "
            f"text {affected[0]}). It drops them or puts its unknown token there, which makes scores too good. "
            "The column n_unknown counts them."
        )
    return n_unknown
