"""Each word's score at each layer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.protocol import OutputRequest, dtype_name
from logprobe.results.display.terminal import progress_bar
from logprobe.results.settings import ScoringOptions
from logprobe.results.tables import span_scores
from logprobe.scoring.job import Job, Measure, Tables
from logprobe.scoring.tabulating import scored_tokens

AskedLayers = str | int | Iterable[int]

_TOLERANCES = {"bfloat16": 0.25, "float16": 0.05}  # mean nats a token, between two ways to round
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Layers(Measure):
    """The logit lens: the states after each layer are put through the model's head."""

    option = "layers"
    needs = "states"
    asked: AskedLayers

    def prepare(self, job: Job) -> Job:
        return super().prepare(job).with_settings(layers=_layer_numbers(self.asked, job.backend.n_layers()))

    def add(self, job: Job, tables: Tables) -> None:
        layers = job.settings.layers or []
        with_last = tuple(dict.fromkeys([*layers, job.backend.n_layers()]))
        options = job.objective.options
        plan = job.plan()
        with progress_bar("Reading layers", job.progress) as report:
            logprobs = job.backend.read(plan, OutputRequest(options.temperature, layers=with_last), report)["logprob"]

        plain = replace(job.objective, options=ScoringOptions(eos=options.eos), variance=False, reference=None)
        outputs = ({"logprob": of_layer, "visible": plan.reads.visible} for of_layer in logprobs.T)
        by_layer = [scored_tokens(plain, job.encoded, plan.reads.token, output, job.is_end) for output in outputs]
        _check_last_layer(job, by_layer[-1].logprob, tables["tokens"].logprob)
        words = tables["words"][["text_id", "word_index", "word"]]
        frames = []
        for layer, tokens in zip(layers, by_layer, strict=False):
            scores = span_scores(tokens, job.outline.in_words)
            frames.append(words.assign(layer=layer, logprob=scores["logprob"], surprisal_bits=scores["surprisal_bits"]))
        tables["layers"] = pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)


def _layer_numbers(asked: object, last: int) -> list[int]:
    if isinstance(asked, str) and asked == "all":
        return list(range(last + 1))
    if isinstance(asked, str):
        words = asked.replace(",", " ").split()
        asked = [int(word) if word.removeprefix("-").isdecimal() else word for word in words]
    given = list(asked) if isinstance(asked, Iterable) else [asked]
    why = ", or a list of such numbers, or 'all'"
    numbers = [whole_number("layers", number, -last - 1, last, why) for number in given or [None]]
    return sorted({number % (last + 1) for number in numbers})


def _check_last_layer(job: Job, last: np.ndarray, ordinary: pd.Series) -> None:
    """Refuse a model whose last layer, put through its head, doesn't give its ordinary scores."""
    gaps = (ordinary - last).abs()[ordinary != last]
    if gaps.sum() > _TOLERANCES.get(dtype_name(job.backend.dtype), _TOLERANCE) * ordinary.count():
        raise LogprobeError(
            f"layers can't be read from {job.backend.name}: its last layer, put through its head, is "
            f"{gaps.mean():.2g} nats a token off its ordinary scores. Leave it out.",
            kind="unreadable layers",
            option="layers",
        )
