"""`logprobe.compare`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logprobe.api import as_model
from logprobe.backends.model import Model
from logprobe.backends.torch.readers import divergence
from logprobe.backends.torch.runner import execute
from logprobe.backends.torch.shortcuts import in_step
from logprobe.comparing.comparison import Comparison, Divergence, check_comparable, compared
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError, warn
from logprobe.scores.scores import Scores
from logprobe.scoring.job import Job, prepare
from logprobe.scoring.options import resolve, start_token
from logprobe.scoring.tokens import scored_tokens
from logprobe.text.passages import passages_of


def compare(
    models: Sequence[Model | str | os.PathLike[str]] | Sequence[Scores],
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
    if not isinstance(models, Sequence) or isinstance(models, str) or len(models) < 2:
        raise LogprobeError("Give a list of two or more models: the reference, then those to compare with it.")
    if runs := [each for each in models if isinstance(each, Scores)]:
        if len(runs) < len(models) or any(x is not None for x in (texts, context, joiner, window, stride, bos, method)):
            raise LogprobeError("Scores are compared as they are. Give only scores, or else models and texts.")
        return compared(runs, {})
    if texts is None:
        raise LogprobeError("Give the texts to compare the models on.")

    passages, loaded = passages_of(texts, context, joiner), list(map(as_model, models))
    if len({model.kind for model in loaded}) > 1:
        check_comparable([{"kind": model.kind, "model": model.name} for model in loaded])
    kin = [i for i, model in enumerate(loaded) if _same_tokens(loaded[0], model)]
    common = window if window is not None else min(resolve(loaded[i]).window for i in kin)
    jobs = [
        prepare(
            model,
            passages,
            resolve(model, window=common if i in kin else window, stride=stride, bos=bos, method=method),
        )
        for i, model in enumerate(loaded)
    ]
    settings = [job.settings() for job in jobs]
    check_comparable(settings)
    for i in kin[1:]:
        _note_precision(loaded[0], loaded[i])
        if reason := _other_input(jobs[0], jobs[i]):
            kin.remove(i)
            warn(f"{loaded[i].name} shares the first's vocabulary, but gets no KL: {reason}")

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
                scores[i] = job.scores(*job.scored(report), settings[i])
    return compared([scores[i] for i in range(len(jobs))], divergences)


def _same_tokens(first: Model, other: Model) -> bool:
    def frame(model: Model) -> tuple[Any, ...]:
        return model._vocabulary.prefix, model._vocabulary.suffix, model._vocabulary.mask_id

    return first._vocabulary.agrees_with(other._vocabulary) and (first.kind == "causal" or frame(first) == frame(other))


def _other_input(first: Job, other: Job) -> str:
    """Why two models of one vocabulary aren't fed the same, and the fix; or "" if they are."""
    if len({start_token(job.model) if job.options.bos else None for job in (first, other)}) > 1:
        return "it has another start token. Leave both out with bos=False."
    fields = ("bounds", "ids", "own", *["word"] * (first.model.kind == "masked"))
    if not all(np.array_equal(getattr(first.encoded, name), getattr(other.encoded, name)) for name in fields):
        return "its tokenizer or template cuts the text otherwise. Give both the first's, with tokenizer=."
    return ""


def _note_precision(first: Model, other: Model) -> None:
    """A copy that was saved in half precision is run in float32 like any other, which is not how it will be used."""
    if other.dtype != first.dtype or other.name == first.name or other._stored_dtype is None:
        return
    stored, used = (str(dtype).removeprefix("torch.") for dtype in (other._stored_dtype, other.dtype))
    sizes = {sum(weight.numel() for weight in model.module.parameters()) for model in (first, other)}
    is_copy = len(sizes) == 1 and (
        first._stored_dtype != other._stored_dtype or first._fingerprint() == other._fingerprint()
    )
    if is_copy and other._stored_dtype.itemsize == 2:
        warn(
            f"{other.name} is stored in {stored}, and both models run in {used}, so only their weights are compared. "
            f"To include the arithmetic, give each its dtype: float32 for the first, and {stored} for this one."
        )


def _in_step(jobs: list[Job], report: Callable[[int, int], None]) -> list[tuple[Scores, Divergence]]:
    jobs = [replace(job, paths=paths) for job, paths in zip(jobs, in_step([job.paths for job in jobs]), strict=True)]
    plan, own = jobs[0].plan(), jobs[0].encoded.own
    found = execute([(job.model, job.paths) for job in jobs], plan, divergence, whole_rows=4, progress=report)
    found = found or dict.fromkeys(("logprob", "kl", "top"), np.empty((0, len(jobs))))
    token, results = plan.reads.token, []
    for i, job in enumerate(jobs):
        readings = {"logprob": found["logprob"][:, i], "visible": plan.reads.visible}
        tables = job.tables(scored_tokens(job.model, job.encoded, job.options, token, readings), job.outline())
        kl, agrees = np.full((2, len(own)), np.nan)
        kl[token], agrees[token] = found["kl"][:, i], found["top"][:, i] == found["top"][:, 0]
        results.append((job.scores(*tables, job.settings()), Divergence(kl[own], agrees[own])))
    return results
