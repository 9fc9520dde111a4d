"""Each word's score at each layer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.protocol import OutputRequest, dtype_name
from logprobe.results.display.terminal import progress_bar
from logprobe.results.tables import span_scores
from logprobe.scoring.job import Job, Measure, Summary, Tables
from logprobe.scoring.options import Options
from logprobe.scoring.readings import scored_tokens, with_ends

AskedLayers = str | int | Iterable[int]

_TOLERANCES = {"bfloat16": 0.25, "float16": 0.05}  # mean nats a token, between two ways to round
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Layers(Measure):
    option = "layers"
    needs = "states"
    asked: AskedLayers

    def prepared(self, job: Job) -> Job:
        return replace(job, settings=job.settings | {"layers": _numbers(self.asked, job.backend.n_layers())})

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        layers = job.settings["layers"]
        with_last = tuple(dict.fromkeys([*layers, job.backend.n_layers()]))
        options = job.objective.options
        encoded = job.encoded
        is_end = None
        if options.eos:
            encoded, is_end = with_ends(job.backend, encoded, job.passages.texts)
        plan = job.objective.plan(encoded, job.passages.texts, encoded.own)
        with progress_bar("Reading layers", progress) as report:
            logprobs = job.backend.read(plan, OutputRequest(options.temperature, layers=with_last), report)["logprob"]

        plain = replace(job.objective, options=Options(eos=options.eos), variance=False, reference=None)
        placed = partial(scored_tokens, plain, encoded, plan.reads.token, is_end=is_end)
        by_layer = [placed({"logprob": own, "visible": plan.reads.visible}) for own in logprobs.T]
        _check_last(job, by_layer[-1].logprob, tables["tokens"].logprob)
        in_words = job.outline().in_words
        words = tables["words"][["text_id", "word_index", "word"]]
        frames = []
        for layer, tokens in zip(layers, by_layer, strict=False):
            scores = span_scores(tokens, in_words)
            frames.append(words.assign(layer=layer, logprob=scores["logprob"], surprisal_bits=scores["surprisal_bits"]))
        tables["layers"] = pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)


def _numbers(asked: object, last: int) -> list[int]:
    if isinstance(asked, str) and asked == "all":
        return list(range(last + 1))
    if isinstance(asked, str):
        words = asked.replace(",", " ").split()
        asked = [int(word) if word.removeprefix("-").isdecimal() else word for word in words]
    given = list(asked) if isinstance(asked, Iterable) else [asked]
    why = ", or a list of such numbers, or 'all'"
    numbers = [whole_number("layers", number, -last - 1, last, why) for number in given or [None]]
    return sorted({number % (last + 1) for number in numbers})


def _check_last(job: Job, last: np.ndarray, ordinary: pd.Series) -> None:
    gaps = (ordinary - last).abs()[ordinary != last]
    if gaps.sum() > _TOLERANCES.get(dtype_name(job.backend.dtype), _TOLERANCE) * ordinary.count():
        raise LogprobeError(
            f"layers can't be read from {job.backend.name}: its last layer, put through its head, is "
            f"{gaps.mean():.2g} nats a token off its ordinary scores. Leave it out."
        )
