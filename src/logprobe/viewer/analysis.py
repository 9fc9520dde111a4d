"""One text's job under one model, taken a step at a time, with every token's scores kept for the next request."""

from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.comparing.alike import check_comparable
from logprobe.analyses.comparing.comparison import compared
from logprobe.core.arrays import Bools, Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.core.statistics import exp
from logprobe.engine.plans import sampling
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, ModelOutput, OutputRequest
from logprobe.inputs.documents import make_documents
from logprobe.results.page import page_data, score_columns, versus_figures
from logprobe.results.scores import Scores
from logprobe.results.summary import Sampling
from logprobe.scoring.job import Summary, Tables, prepare, started_as_in
from logprobe.scoring.objectives import Masked, objective_for
from logprobe.scoring.options import Options
from logprobe.scoring.steps import scored_tokens
from logprobe.scoring.turns import context_table
from logprobe.viewer.options import ScoreRequest

Event = dict[str, Any]

_ALTERNATIVES = 5
_FIRST_SCREEN = 64  # tokens of a long causal text that are sent ahead of their window


class Analysis:
    def __init__(self, backend: Backend, text: str, temperature: float, bias_scale: float, context: str = "") -> None:
        options = Options(temperature=temperature)
        if backend.abilities.has("top"):
            options = replace(options, top_k=min(_ALTERNATIVES, backend.n_logits))
        if backend.abilities.has("distribution"):
            options = replace(options, entropy=True, rank=True)
        if context and backend.encoder is None:
            context = ""  # as with the options for masked models, a client needn't know the kind
        self.job = prepare(backend, make_documents(text, context or None, None, as_typed=True), options, quiet=True)
        self.job.settings["share_lost"] = backend.vocabulary.share_lost([text])
        self._given = (text, temperature, bias_scale, context)
        if bias_scale != 1:
            backend.require("bias_scale", "states")
            from logprobe.analyses.bias.steering import steer, usual_bias  # which need torch

            bias = usual_bias(self.job.backend, bias_scale)
            self.job = self.job.on(*steer(self.job.backend, bias, bias_scale))
        self._outline = self.job.outline()
        n_tokens = len(self.job.encoded.ids)
        self._readings = self.job.objective.wanted.blank(n_tokens) | {"visible": np.zeros(n_tokens, np.int64)}
        self._orders: dict[tuple[str, int], Ints] = {}
        self._random_masking: dict[tuple[float | None, int], float] = {}

    def events(self, form: ScoreRequest, default_probability: float) -> Iterator[Event]:
        """Between two events lies at most one step of work, so the caller can stop, or serve someone else."""
        objective = self.job.objective
        if not isinstance(objective, Masked):
            yield from self._show(self.job.encoded.own, self.job.settings)
            return
        share = form.mask_probability or default_probability
        options = replace(objective.options, mask_probability=share, select=form.select, seed=form.seed)
        objective = replace(objective, options=objective_for(objective.backend, options).options)
        n_tokens = len(self.job.encoded.ids)
        if max(form.tokens, default=-1) >= n_tokens:
            raise LogprobeError(f"The text has {n_tokens:,} tokens, counted from 0. Ask for one of them.")
        order = yield from self._order(objective)
        chosen = sampling.first_share(order, self.job.encoded.bounds, max(share, form.up_to))
        is_random = chosen[form.tokens].all() and form.select == "random"
        chosen[form.tokens] = True
        sampled: Sampling = "none"
        if not chosen.all():
            sampled = "tokens" if is_random else "uneven"
        yield from self._show(chosen, self.job.settings | asdict(options), order, sampled)
        if n_tokens:
            yield from self._mask_at_random(replace(objective, options=replace(options, method="random")))

    def against(self, first: Scores) -> Iterator[Event]:
        """Score every token, and compare the result with another model's."""
        if (alike := started_as_in([first.settings], self.job.backend)) is not self.job.backend:
            yield from Analysis(alike, *self._given).against(first)
            return
        check_comparable([first.settings, self.job.settings])
        yield from (event for event in self._compute(self.job.encoded.own) if event["event"] == "progress")
        comparison = compared([first, self.scores()], {})
        words = score_columns(comparison.scores[1].words[["logprob"]])
        yield {"event": "versus"} | versus_figures(comparison.models, 1) | words

    def scores(self) -> Scores:
        """Of the tokens that are known so far."""
        return self.job.scores(*self._tables(self.job.encoded.own))

    @property
    def _known(self) -> Bools:
        return ~np.isnan(self._readings["logprob"])

    def _show(
        self, chosen: Bools, settings: dict[str, Any], order: Ints | None = None, sampled: Sampling = "none"
    ) -> Iterator[Event]:
        unscored, _ = self._tables(np.zeros_like(chosen), order)
        if (contexts := context_table(self.job.backend.vocabulary, self.job.passages, None)) is not None:
            unscored["contexts"] = contexts
        yield {"event": "tokens"} | page_data(unscored, None, settings) | self._about_model()
        if (ready := chosen & self._known).any():
            yield self._scores(np.flatnonzero(ready)) | {"computed": False}
        if not self.job.objective.sees_ahead and chosen.sum() > 2 * _FIRST_SCREEN:
            yield from self._compute(chosen & (chosen.cumsum() <= _FIRST_SCREEN))
        yield from self._compute(chosen)
        _, summary = self._tables(chosen, None, sampled)
        yield {"event": "summary"} | summary

    def _about_model(self) -> Event:
        can_write = self.job.backend.abilities.has("states") and not self.job.objective.sees_ahead
        return {"markers": self._markers(), "can_write": can_write}

    def _markers(self) -> dict[str, bool]:
        """The labels of special tokens, which can't be typed, and whether each ends a text."""
        if not self.job.objective.wanted.top_k:
            return {}
        vocabulary = self.job.backend.vocabulary
        ids = sorted(vocabulary.special_ids)
        ends = set() if self.job.objective.sees_ahead else {*ids} - {vocabulary.unknown_id} | {vocabulary.eos_id}
        return {label: number in ends for number, label in zip(ids, vocabulary.labels(np.array(ids, int)), strict=True)}

    def _compute(self, chosen: Bools) -> Iterator[Event]:
        plan = self.job.plan(chosen & ~self._known)
        for token, found, progress in self._steps(plan, self.job.objective.wanted, "Scoring…"):
            for name, values in found.items():
                self._readings[name][token] = values
            yield self._scores(token) | {"computed": True}
            yield progress

    def _order(self, objective: Masked) -> Generator[Event, None, Ints]:
        key = (objective.options.select, objective.options.seed)
        if key not in self._orders:
            rough = np.empty(0)
            if (plan := objective.first_pass(self.job.encoded, self.job.passages.texts)) is not None:
                rough = yield from self._mean_logprobs(plan, "Finding the hard places…")
            _remember(self._orders, key, objective.order(self.job.encoded, self.job.passages.texts, rough))
        return self._orders[key]

    def _mask_at_random(self, objective: Masked) -> Iterator[Event]:
        key = (objective.options.mask_probability, objective.options.seed)
        if key not in self._random_masking:
            plan = replace(self.job, objective=objective).plan()
            logprobs = yield from self._mean_logprobs(plan, "Masking at random…")
            _remember(self._random_masking, key, float(exp(-float(np.nanmean(logprobs)))))
        yield {"event": "random_masking", "mask_probability": key[0], "perplexity": self._random_masking[key]}

    def _mean_logprobs(self, plan: Plan, task: str) -> Generator[Event, None, Floats]:
        """Each token's mean over its reads, or NaN."""
        n = len(self.job.encoded.ids)
        total = np.zeros(n)
        for token, found, progress in self._steps(plan, OutputRequest(self.job.objective.options.temperature), task):
            np.add.at(total, token, found["logprob"])
            yield progress
        reads = np.bincount(plan.reads.token, minlength=n)
        return np.divide(total, reads, out=np.full(n, np.nan), where=reads > 0)

    def _steps(self, plan: Plan, wanted: OutputRequest, task: str) -> Iterator[tuple[Ints, ModelOutput, Event]]:
        backend = self.job.backend
        done = 0
        for step in plan.sub_plans(backend.abilities.batch_tokens // 4):
            found = backend.read(step, wanted) | {"visible": step.reads.visible}
            done += len(step.reads.token)
            progress = {"event": "progress", "task": task, "done": done, "total": len(plan.reads.token)}
            yield step.reads.token, found, progress

    def _scores(self, token: Ints) -> Event:
        found = {name: values[token] for name, values in self._readings.items()}
        columns: dict[str, Any] = {"logprob": found["logprob"]}
        if "entropy" in found:
            columns |= {"entropy_bits": found["entropy"] / np.log(2), "rank": found["rank"]}
        if "top_ids" in found:
            labels = np.array(self.job.backend.vocabulary.labels(found["top_ids"].ravel()), object)
            columns |= {"top_tokens": list(labels.reshape(len(token), -1)), "top_logprobs": list(found["top_logprobs"])}
        return {"event": "scores", "index": token.tolist()} | score_columns(pd.DataFrame(columns))

    def _tables(self, shown: Bools, order: Ints | None = None, sampled: Sampling = "none") -> tuple[Tables, Summary]:
        token = np.flatnonzero(shown & self._known)
        found = {name: values[token] for name, values in self._readings.items()}
        tokens = scored_tokens(self.job.objective, self.job.encoded, token, found, order=order)
        return self.job.tables(tokens, self._outline, sampled)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= 16:
        del cache[next(iter(cache))]
    cache[key] = value
