"""Score the same texts with several models: in step where they share a vocabulary, which gives their KL."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from logprobe.analyses.comparing.alike import check_comparable, check_kinds
from logprobe.analyses.comparing.limits import Limits, check_measurable
from logprobe.analyses.comparing.tables import Divergence
from logprobe.core.arrays import Bools
from logprobe.core.errors import warn
from logprobe.engine.identity import describe_changes
from logprobe.engine.plans.causal import common_packing
from logprobe.engine.protocol import Backend, OutputRequest, ProgressCallback, dtype_name
from logprobe.inputs.arrangement import allows_word_boundary
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.results.display.terminal import progress_bar
from logprobe.results.scores import Scores
from logprobe.scoring.boundary import corrected_by_default
from logprobe.scoring.in_step import share_vocabulary, why_not_in_step
from logprobe.scoring.job import Job, prepare, started_alike
from logprobe.scoring.objectives import usual_window
from logprobe.scoring.options import Options
from logprobe.scoring.steps import check_ids, run_model, scored_tokens


def run_together(
    backends: list[Backend], passages: Documents, options: Options, limits: Limits, progress: bool | None
) -> tuple[list[Scores], dict[int, Divergence]]:
    check_kinds([{"kind": each.kind, "model": each.name} for each in backends])
    kin = [i for i, each in enumerate(backends) if i == 0 or share_vocabulary(backends[0], each)]
    backends = list(started_alike(backends))
    alike = options
    if options.window is None and not passages.has_context:  # each model sees all of a context that it can hold
        alike = replace(options, window=min(usual_window(backends[i]) for i in kin))
    jobs = [_prepared(each, passages, alike if i in kin else options) for i, each in enumerate(backends)]
    check_comparable([job.settings for job in jobs])
    for i in kin[1:]:
        _note_precision(jobs[0].backend, jobs[i].backend)
        if reason := why_not_in_step(jobs[0], jobs[i]):
            kin.remove(i)
            warn(f"{backends[i].name} shares the first's vocabulary, but gets no KL: {reason}")
    for i in set(range(len(jobs))) - set(kin):
        check_measurable(limits, backends[i].name)

    scores: dict[int, Scores] = {}
    divergences: dict[int, Divergence] = {}
    if len(kin) > 1:
        with progress_bar("Scoring in step", progress) as report:
            for i, found in zip(kin, _in_step([jobs[i] for i in kin], report), strict=True):
                scores[i], divergences[i] = found
        del divergences[0]
    for i, job in enumerate(jobs):
        if i not in scores:
            scores[i] = _alone(job, progress)
    return [scores[i] for i in range(len(jobs))], divergences


def run_in_turn(
    backends: Iterable[Backend], passages: Documents, options: Options, progress: bool | None
) -> list[Scores]:
    """No model is held while the next is fetched."""
    return list(map(lambda each: _alone(_prepared(each, passages, options), progress), started_alike(backends)))  # noqa: C417


def _prepared(backend: Backend, passages: Documents, options: Options) -> Job:
    """The rows of a table of words or regions get the scores that `score` gives them."""
    source = passages.source
    if (
        source is not None
        and allows_word_boundary(source)
        and (source.parts is not None or source.positions is not None)
    ):
        options = corrected_by_default(options, backend)
    return prepare(backend, passages, options)


def _alone(job: Job, progress: bool | None) -> Scores:
    with progress_bar(f"Scoring with {job.backend.name}", progress) as report:
        return job.scores(*job.run(report))


def _note_precision(first: Backend, other: Backend) -> None:
    """A copy that was saved in half precision is run in float32 like any other, which is not how it will be used."""
    stored = other.stored_dtype
    if other.dtype != first.dtype or other.name == first.name or stored not in ("float16", "bfloat16"):
        return
    has_same_shape = not describe_changes(first.identity().config, other.identity().config)
    has_same_weights = first.identity().weights == other.identity().weights
    if has_same_shape and (first.stored_dtype != stored or has_same_weights):
        warn(
            f"{other.name} is stored in {stored}, and both models run in {dtype_name(other.dtype)}, so only their "
            "weights are compared. To include the arithmetic, give each its dtype: float32 for the first, and "
            f"{stored} for this one."
        )


def _with_any_ends(job: Job) -> tuple[Encoded, Bools | None]:
    return job.encoded, job.is_end


def _in_step(jobs: list[Job], report: ProgressCallback) -> list[tuple[Scores, Divergence]]:
    first, *others = jobs
    objective = replace(first.objective, packing=common_packing([job.objective.packing for job in jobs]))
    encoded, is_end = _with_any_ends(first)
    for job in jobs:
        check_ids(job.backend, encoded)
    plan = objective.plan(encoded, first.passages.texts, encoded.own)
    found = first.backend.read(plan, OutputRequest(versus=tuple(job.backend for job in others)), report)
    token = plan.reads.token
    own = encoded.own & (bool(first.objective.options.eos) | ~first.is_end)
    results = []
    for i, job in enumerate(jobs):
        readings = {"logprob": found["logprob"][:, i], "visible": plan.reads.visible}
        if job.objective.options.word_boundary:  # which takes a pass of its own
            tokens = scored_tokens(job.objective, job.encoded, *run_model(job.objective, job.plan(), report), is_end)
        else:
            tokens = scored_tokens(job.objective, _with_any_ends(job)[0], token, readings, is_end)
        kl, agrees = np.full((2, len(own)), np.nan)
        kl[token] = found["kl"][:, i]
        agrees[token] = found["top"][:, i] == found["top"][:, 0]
        results.append((job.scores(*job.tables(tokens, job.outline())), Divergence(kl[own], agrees[own])))
    return results
