"""The former interface, over the driver, until its callers have switched."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from logprobe.core.errors import gathering_notes
from logprobe.results.settings import Settings
from logprobe.scoring import driver, steps
from logprobe.scoring.measures import base

Tables = steps.Tables
Summary = dict[str, Any]


class Measure:
    option: Any = ""
    needs: Any = "target"
    needs_every_token: Any = True

    def check(self, job: Any) -> None:
        base.Measure.prepare(self, job)  # type: ignore[arg-type]


@dataclass
class _Adapted(base.Measure):
    old: Any

    def prepare(self, job: steps.Job) -> steps.Job:
        self.old.check(_old(job))
        return job

    def add(self, job: steps.Job, tables: Tables) -> None:
        self.old.add(_old(job), tables, {}, False)


def adapt(measure: Any) -> Any:
    return _Adapted(measure) if isinstance(measure, Measure) else measure


@dataclass(frozen=True)
class Job:
    inner: steps.Job
    objective: Any
    settings: dict[str, Any]

    @property
    def new(self) -> steps.Job:
        return replace(self.inner, objective=self.objective, settings=Settings.of(self.settings))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.new, {"passages": "documents"}.get(name, name))

    def on(self, backend: Any, settings: dict[str, Any]) -> "Job":
        return Job(self.inner, replace(self.objective, backend=backend), self.settings | settings)

    def outline(self) -> Any:
        return self.inner.outline

    def score(self, measures: Any = (), progress: bool | None = False) -> Any:
        return driver.score_job(replace(self.new, progress=progress), list(map(adapt, measures))).scores()

    def tables(self, tokens: Any, outline: Any, sampling: Any = None) -> Any:
        batch = steps.tabulate(self.new, tokens, sampling)
        return batch.tables, batch.totals.summary()

    def scores(self, tables: Tables, summary: Summary) -> Any:
        totals: Any = SimpleNamespace(summary=lambda: summary)
        return steps.ScoredBatch(self.new, tables, totals).scores()

    def run(self, report: Any) -> Any:
        batch = driver.score_job(self.new)
        return batch.tables, batch.totals.summary()


def _old(job: steps.Job) -> Job:
    return Job(job, job.objective, job.settings.as_dict())


def prepare(backend: Any, passages: Any, options: Any, quiet: bool = False) -> Job:
    with gathering_notes() if quiet else nullcontext():
        return _old(
            steps.tokenize(backend, passages, options.replace(markers=bool(options.markers)) if quiet else options)
        )


def cut_contexts(objective: Any, encoded: Any) -> Any:
    first = encoded.sequences[:-1][objective.overflows(encoded)]
    first = first[first < len(encoded.own)]
    return np.unique(encoded.text[first[~encoded.own[first]]])


def takes_totals(job: Job) -> bool:
    return driver._takes_totals(job.new)


def text_totals(job: Job) -> Any:
    return driver._score_totals(job.new).tables["texts"]


ahead = driver._prefetch


def started_alike(backends: Any) -> Any:
    from logprobe.scoring.in_step import start_alike

    return start_alike(backends)


def started_as_in(runs: Any, backend: Any) -> Any:
    from logprobe.scoring.in_step import start_alike

    return next(start_alike([backend], list(map(Settings.of, runs))))


def for_tooltips(backend: Any, top_k: int) -> dict[str, Any]:
    abilities = backend.abilities
    options: dict[str, Any] = {"entropy": True, "rank": True} if abilities.has("distribution") else {}
    return options | ({"top_k": min(top_k, abilities.max_top_k or top_k)} if abilities.has("top") else {})
