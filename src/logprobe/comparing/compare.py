"""`logprobe.compare`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logprobe.backends.identity import changed_values
from logprobe.backends.loading import ModelLike, as_backend
from logprobe.backends.protocol import Backend, Report, Wanted, dtype_name
from logprobe.comparing.comparison import Comparison, Divergence, check_comparable, check_kinds, compared
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError, warn
from logprobe.plans.trees import common_packing
from logprobe.scores.scores import Scores
from logprobe.scoring.job import Job, prepare
from logprobe.scoring.objectives import sees_ahead, usual_window
from logprobe.scoring.options import Options
from logprobe.scoring.readings import scored_tokens
from logprobe.text.passages import passages_of


def compare(
    models: Sequence[ModelLike] | Sequence[Scores],
    texts: str | Iterable[Any] | None = None,
    *,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    bos: bool | None = None,
    method: str | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Compare models on the same texts by bits per byte, which is fair across tokenizers.

    Args:
        models: Two or more of one kind. The first is the reference. Those that share its vocabulary run in step with
            it, in windows of one size, which gives their KL too. Or else `Scores` of the same texts, without `texts`.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    if not isinstance(models, Sequence) or isinstance(models, str) or len(models) < 2:
        raise LogprobeError("Give a list of two or more models: the reference, then those to compare with it.")
    if runs := [each for each in models if isinstance(each, Scores)]:
        has_texts = any(each is not None for each in (texts, context, joiner))
        if len(runs) < len(models) or has_texts or options != Options():
            raise LogprobeError("Scores are compared as they are. Give only scores, or else models and texts.")
        return compared(runs, {})
    if texts is None:
        raise LogprobeError("Give the texts to compare the models on.")

    passages = passages_of(texts, context, joiner)
    backends = list(map(as_backend, models))
    check_kinds([{"kind": each.kind, "model": each.name} for each in backends])
    first = backends[0]
    kin = [i for i, each in enumerate(backends) if i == 0 or _are_kin(first, each)]
    alike = options
    if window is None:
        alike = replace(options, window=min(usual_window(backends[i]) for i in kin))
    jobs = [prepare(each, passages, alike if i in kin else options) for i, each in enumerate(backends)]
    check_comparable([job.settings for job in jobs])
    for i in kin[1:]:
        _note_precision(jobs[0].backend, jobs[i].backend)
        if reason := _why_not_in_step(jobs[0], jobs[i]):
            kin.remove(i)
            warn(f"{backends[i].name} shares the first's vocabulary, but gets no KL: {reason}")

    scores: dict[int, Scores] = {}
    divergences: dict[int, Divergence] = {}
    if len(kin) > 1:
        with progress_bar("Scoring in step", progress) as report:
            for i, found in zip(kin, _in_step([jobs[i] for i in kin], report), strict=True):
                scores[i], divergences[i] = found
        del divergences[0]
    for i, job in enumerate(jobs):
        if i not in scores:
            with progress_bar(f"Scoring with model {i + 1} of {len(jobs)}", progress) as report:
                scores[i] = job.scores(*job.run(report))
    return compared([scores[i] for i in range(len(jobs))], divergences)


def _are_kin(first: Backend, other: Backend) -> bool:
    """Whether they have the same tokens, and if they are masked, the same markers."""
    markers = {(each.prefix, each.suffix, each.mask_id) for each in (first.vocabulary, other.vocabulary)}
    return first.vocabulary.agrees_with(other.vocabulary) and (len(markers) == 1 or not sees_ahead(first))


def _why_not_in_step(first: Job, other: Job) -> str:
    """Why two models of one vocabulary can't be fed the same, and the fix; or "" if they can."""
    if not first.backend.runs_in_step_with(other.backend):
        return "their engines can't run side by side."
    arrays = ["bounds", "ids", "own"]
    is_framed_alike = first.objective.frame == other.objective.frame
    if first.objective.sees_ahead:
        arrays.append("word")  # which decides what is masked
    elif not is_framed_alike:
        return "it has another start token. Leave both out with bos=False."
    is_cut_alike = all(np.array_equal(getattr(first.encoded, name), getattr(other.encoded, name)) for name in arrays)
    if not (is_framed_alike and is_cut_alike):
        return "its tokenizer or template cuts the text otherwise. Give both the first's, with tokenizer=."
    return ""


def _note_precision(first: Backend, other: Backend) -> None:
    """A copy that was saved in half precision is run in float32 like any other, which is not how it will be used."""
    stored = other.stored_dtype
    if other.dtype != first.dtype or other.name == first.name or stored not in ("float16", "bfloat16"):
        return
    has_same_shape = not changed_values(first.identity().config, other.identity().config)
    has_same_weights = first.identity().weights == other.identity().weights
    if has_same_shape and (first.stored_dtype != stored or has_same_weights):
        warn(
            f"{other.name} is stored in {stored}, and both models run in {dtype_name(other.dtype)}, so only their "
            "weights are compared. To include the arithmetic, give each its dtype: float32 for the first, and "
            f"{stored} for this one."
        )


def _in_step(jobs: list[Job], report: Report) -> list[tuple[Scores, Divergence]]:
    first, *others = jobs
    objective = replace(first.objective, packing=common_packing([job.objective.packing for job in jobs]))
    plan = replace(first, objective=objective).plan()
    found = first.backend.read(plan, Wanted(versus=tuple(job.backend for job in others)), report)
    token = plan.reads.token
    own = first.encoded.own
    results = []
    for i, job in enumerate(jobs):
        readings = {"logprob": found["logprob"][:, i], "visible": plan.reads.visible}
        tokens = scored_tokens(job.objective, job.encoded, token, readings)
        kl, agrees = np.full((2, len(own)), np.nan)
        kl[token] = found["kl"][:, i]
        agrees[token] = found["top"][:, i] == found["top"][:, 0]
        results.append((job.scores(*job.tables(tokens, job.outline())), Divergence(kl[own], agrees[own])))
    return results
