"""One text under one model, scored a step at a time, with every token's scores kept for the next request."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from logprobe.backends.model import Model
from logprobe.backends.torch.batches import Budget
from logprobe.backends.torch.probe import exact_paths
from logprobe.backends.torch.reduce import Statistics
from logprobe.backends.torch.runner import Readings, blank_readings, run
from logprobe.bias.biases import find_biases
from logprobe.bias.steering import steer
from logprobe.comparing.comparison import check_comparable, compared
from logprobe.errors import LogprobeError
from logprobe.plans import sampling
from logprobe.plans.plan import Plan
from logprobe.ragged import Bools, Floats, Ints
from logprobe.scores.outline import Outline, outline_of
from logprobe.scores.page import page_data, score_columns, versus_data
from logprobe.scores.scores import Scores
from logprobe.scores.summary import Sampling, exp
from logprobe.scores.tables import build_tables
from logprobe.scoring.options import Options, resolve
from logprobe.scoring.selection import first_pass, selection_order
from logprobe.scoring.settings import settings_of
from logprobe.scoring.tokens import check_ids, plan_for, scored_tokens, statistics_for
from logprobe.text.characters import Characters
from logprobe.tokens.encoding import count_unknown, encode
from logprobe.viewer.forms import ScoreRequest

Event = dict[str, Any]

_ALTERNATIVES = 5
_FIRST_SCREEN = 64  # tokens of a long causal text that are sent ahead of their window


class Analysis:
    def __init__(self, model: Model, text: str, temperature: float, bias_scale: float) -> None:
        self.model, self.texts, self.characters = model, [text], Characters([text])
        self.options = self._resolve(temperature=temperature)
        self.encoded = encode(model._vocabulary, self.texts, None)
        check_ids(model, self.encoded)
        self.paths = exact_paths(model, self.options.window)
        self.steering = steer(model, usual_bias(model, bias_scale), bias_scale)
        self.readings = blank_readings(len(self.encoded.ids), statistics_for(model, self.options))
        self.readings["visible"] = np.zeros(len(self.encoded.ids), np.int64)
        self.orders: dict[tuple[str, int], Ints] = {}
        self.random_masking: dict[tuple[float, int], float] = {}

    def events(self, asked: ScoreRequest, default_probability: float) -> Iterator[Event]:
        """Between two events lies at most one step of work, so the caller can stop, or serve someone else."""
        options, wanted, order = self.options, self.encoded.own, None
        sampled: Sampling = "none"
        if self.model.kind == "masked":
            share = asked.mask_probability or default_probability
            options = self._resolve(
                temperature=asked.temperature, mask_probability=share, select=asked.select, seed=asked.seed
            )
            if max(asked.tokens, default=-1) >= len(wanted):
                raise LogprobeError(f"The text has {len(wanted):,} tokens, counted from 0. Ask for one of them.")
            order = yield from self._order(options)
            wanted = sampling.front(order, self.encoded.bounds, max(share, asked.up_to))
            by_hand = not wanted[asked.tokens].all()
            wanted[asked.tokens] = True
            sampled = "none" if wanted.all() else "uneven" if by_hand or asked.select != "random" else "tokens"

        settings = settings_of(self.model, options, self.paths) | self.steering.settings
        yield {"event": "tokens"} | page_data(self._tables(np.zeros_like(wanted), order)[0], None, settings)
        if (ready := wanted & self._known).any():
            yield self._scores(np.flatnonzero(ready)) | {"computed": False}
        if self.model.kind == "causal" and len(wanted) > 2 * _FIRST_SCREEN:
            yield from self._compute(np.arange(len(wanted)) < _FIRST_SCREEN)
        yield from self._compute(wanted)
        yield {"event": "summary"} | self._tables(wanted, None, sampled)[1]
        if self.model.kind == "masked" and len(wanted):
            yield from self._random_masking(replace(options, method="random"))

    def against(self, first: Scores) -> Iterator[Event]:
        """Score every token, and compare the result with another model's."""
        check_comparable([first.settings, self.scores().settings])
        yield from (event for event in self._compute(self.encoded.own) if event["event"] == "progress")
        comparison = compared([first, self.scores()], {})
        yield {"event": "versus"} | versus_data(comparison.models, 1, comparison.scores[1].words)

    def scores(self) -> Scores:
        """Of the tokens that are known so far."""
        settings = settings_of(self.model, self.options, self.paths) | self.steering.settings
        return Scores(*self._tables(self.encoded.own, None), settings)

    @property
    def _known(self) -> Bools:
        return ~np.isnan(self.readings["logprob"])

    @cached_property
    def _n_unknown(self) -> Ints:
        return count_unknown(self.encoded, self.model._vocabulary, self.characters)

    @cached_property
    def _outline(self) -> Outline:
        return outline_of(self.characters, self.encoded.text, self.encoded.start, self.encoded.end, None)

    def _resolve(self, **chosen: Any) -> Options:
        return resolve(self.model, entropy=True, rank=True, top_k=min(_ALTERNATIVES, self.model._n_logits), **chosen)

    def _compute(self, wanted: Bools) -> Iterator[Event]:
        plan = plan_for(self.model, self.paths, self.encoded, self.texts, self.options, wanted & ~self._known)
        for token, found, progress in self._steps(plan, statistics_for(self.model, self.options), "Scoring…"):
            for name, values in found.items():
                self.readings[name][token] = values
            yield self._scores(token) | {"computed": True}
            yield progress

    def _order(self, options: Options) -> Generator[Event, None, Ints]:
        key = options.select, options.seed
        if key not in self.orders:
            rough = None
            if options.select == "adaptive":
                plan = first_pass(self.model, self.encoded, self.texts, options)
                rough = yield from self._mean_logprobs(plan, "Finding the hard places…")
            _remember(self.orders, key, selection_order(self.encoded, self.texts, options, rough))
        return self.orders[key]

    def _random_masking(self, options: Options) -> Iterator[Event]:
        assert options.mask_probability is not None
        key = options.mask_probability, options.seed
        if key not in self.random_masking:
            plan = plan_for(self.model, self.paths, self.encoded, self.texts, options, self.encoded.own)
            logprobs = yield from self._mean_logprobs(plan, "Masking at random…")
            _remember(self.random_masking, key, float(exp(-float(np.nanmean(logprobs)))))
        yield {"event": "random_masking", "mask_probability": key[0], "perplexity": self.random_masking[key]}

    def _mean_logprobs(self, plan: Plan, task: str) -> Generator[Event, None, Floats]:
        """Each token's mean over its reads, or NaN."""
        n = len(self.encoded.ids)
        total, reads = np.zeros(n), np.bincount(plan.reads.token, minlength=n)
        for token, found, progress in self._steps(plan, Statistics(self.options.temperature), task):
            np.add.at(total, token, found["logprob"])
            yield progress
        return np.divide(total, reads, out=np.full(n, np.nan), where=reads > 0)

    def _steps(self, plan: Plan, statistics: Statistics, task: str) -> Iterator[tuple[Ints, Readings, Event]]:
        done = 0
        for step in plan.in_steps(Budget.for_device(self.model.device).tokens // 4):
            found = run(self.steering.model, self.paths, step, replace(statistics, shift=self.steering.shift))
            found |= {"visible": step.reads.visible}
            done += len(step.reads.token)
            yield (
                step.reads.token,
                found,
                {"event": "progress", "task": task, "done": done, "total": len(plan.reads.token)},
            )

    def _scores(self, token: Ints) -> Event:
        found = {name: values[token] for name, values in self.readings.items()}
        columns = {
            "logprob": found["logprob"],
            "entropy_bits": found["entropy"] / np.log(2),
            "rank": found["rank"],
            "top_tokens": list(
                np.array(self.model._vocabulary.labels(found["top_ids"].ravel()), object).reshape(len(token), -1)
            ),
            "top_logprobs": list(found["top_logprobs"]),
        }
        return {"event": "scores", "index": token.tolist()} | score_columns(pd.DataFrame(columns))

    def _tables(
        self, shown: Bools, order: Ints | None, sampled: Sampling = "none"
    ) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
        token = np.flatnonzero(shown & self._known)
        found = {name: values[token] for name, values in self.readings.items()}
        tokens = scored_tokens(self.model, self.encoded, self.options, token, found, order=order)
        return build_tables(self._outline, tokens, self._n_unknown, self.options.method, sampled)


def usual_bias(model: Model, scale: float) -> str | None:
    """The one that the slider scales. The page names it, so it needs no warning."""
    return None if scale == 1 or find_biases(model) else "mean_hidden"


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= 16:
        del cache[next(iter(cache))]
    cache[key] = value
