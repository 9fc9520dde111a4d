"""`logprobe.sweep`: what scaling a bias does to generated text, against a human's text and against temperature."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from logprobe.analyses.bias.generate import (
    FREQUENT,
    MOST_TOKENS,
    after_start,
    check_room,
    checked_decoding,
    diversity,
    tokenized,
)
from logprobe.analyses.bias.steering import BiasLike, choose_bias, steer
from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.core.statistics import exp
from logprobe.core.wording import number
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.torch.backend import as_torch
from logprobe.engine.torch.generation import exact_strategy, generate_rows
from logprobe.inputs.documents import documents_after, make_documents
from logprobe.inputs.tokens.vocabulary import Pieces
from logprobe.results.display.drawing import save_figure
from logprobe.results.display.terminal import progress_bar
from logprobe.scoring.job import prepare
from logprobe.scoring.objectives import sees_ahead
from logprobe.scoring.options import Options
from logprobe.scoring.steps import model_settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_PROMPTS = 10
_GROUPS = 20  # of prompts, for the jackknife


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `logprobe.sweep` returns.

    Attributes:
        table: A row for the human text and for each setting: its `method` and `value`, each measure with its 95%
            interval (`_low`, `_high`), and its `distance` from the human text.
        samples: Every `prompt` and `continuation`, by method and value.
        summary: The recommended `bias_scale`, the closest `temperature`, and a `sentence`.
        settings: All that is needed to repeat the run.
    """

    table: pd.DataFrame
    samples: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each measure of diversity against the judge's perplexity. `path` may end in png, svg or pdf."""
        from logprobe.analyses.bias import plots

        return save_figure(plots.sweep(self.table), path)

    def __repr__(self) -> str:
        return f"Sweep({self.summary['sentence']})"


def sweep(
    model: ModelLike,
    texts: Iterable[str | None],
    *,
    judge: ModelLike,
    bias: BiasLike = None,
    bias_scales: Iterable[float] = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5),
    temperatures: Iterable[float] = (0.9, 1.05, 1.1, 1.2),
    prompt_tokens: int = 16,
    max_new_tokens: int = 60,
    top_k: int = 0,
    top_p: float = 0.9,
    seed: int = 0,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Sweep:
    """Continue the beginnings of human texts at each bias scale and each temperature, and measure the results.

    Args:
        texts: Ten or more, and better a hundred. Each one's first `prompt_tokens` are a prompt, and its next
            `max_new_tokens` the human continuation. Shorter texts are left out.
        judge: Another causal model, whose perplexity stands for quality.

    The other options are those of `logprobe.generate`. No continuation may end early, so that all are equally long.
    """
    passages = make_documents(texts, None, None, as_typed)
    backend = as_torch(as_backend(model), "sweep")
    referee = as_backend(judge)
    decoding = replace(checked_decoding(backend, max_new_tokens, 1.0, top_k, top_p, seed), may_end=False)
    if sees_ahead(referee) or referee.identity().weights == backend.identity().weights:
        raise LogprobeError(
            "The judge must be another causal model: every model likes its own text. Name one with judge=."
        )
    bias_scales = list(bias_scales)
    temperatures = list(temperatures)
    if not bias_scales or not all(isinstance(value, Real) for value in bias_scales + temperatures):
        raise LogprobeError("Give one or more numbers as bias_scales, and numbers as temperatures.")
    for value in temperatures:
        checked_decoding(backend, max_new_tokens, value, top_k, top_p, seed)
    whole_number("prompt_tokens", prompt_tokens, 1, MOST_TOKENS)
    chosen = choose_bias(backend, bias)

    pieces = tokenized(backend, replace(passages, leads=None))
    cases = _cases(passages.texts, pieces, prompt_tokens, max_new_tokens)
    prompts = [case.prompt for case in cases]
    rows = after_start(backend, [case.prompt_ids for case in cases])
    check_room(backend, max(map(len, rows)), "A prompt")
    n_frequent = min(FREQUENT, len(set(pieces.ids)) // 4 + 1)
    frequent = np.argsort(-np.bincount(pieces.ids), kind="stable")[:n_frequent]

    def continued(method: str, value: float) -> tuple[list[Ints], list[str]]:
        if method == "human":
            return [case.ids for case in cases], [case.continuation for case in cases]
        if method == "bias_scale":
            new = generate_rows(steer(backend, chosen, value).backend, exact_strategy(backend), rows, decoding)
        else:
            new = generate_rows(backend, exact_strategy(backend), rows, replace(decoding, temperature=float(value)))
        return new, [text.rstrip("\ufffd") for text in backend.vocabulary.decode(new)]  # it may stop in a character

    conditions = [("human", np.nan)]
    conditions += [("bias_scale", value) for value in bias_scales]
    conditions += [("temperature", value) for value in temperatures]
    measured = []
    samples = []
    with progress_bar("Sweeping", progress) as report:
        for step, (method, value) in enumerate(conditions, 1):
            new, written = continued(method, value)
            judged = prepare(referee, documents_after(written, prompts), Options(), quiet=True).score().texts
            measured.append(_jackknifed(new, judged, frequent))
            samples += [(method, value, *pair) for pair in zip(prompts, written, strict=True)]
            report(step, len(conditions))

    table = pd.DataFrame(conditions, columns=["method", "value"]).join(_table(measured, len(cases)))
    settings = model_settings(backend) | {"judge": referee.name, "bias": chosen.name, "prompt_tokens": prompt_tokens}
    settings |= {key: value for key, value in asdict(decoding).items() if key not in ("may_end", "temperature")}
    columns = ["method", "value", "prompt", "continuation"]
    return Sweep(table, pd.DataFrame(samples, columns=columns), _summary(table, len(cases)), settings)


@dataclass(frozen=True)
class _Case:
    prompt: str
    prompt_ids: Ints
    continuation: str
    ids: Ints


def _cases(texts: list[str], pieces: Pieces, prompt_tokens: int, new_tokens: int) -> list[_Case]:
    """A prompt runs on to the end of a character, whose bytes may be several tokens."""
    cases = []
    for text, (first, stop) in zip(texts, pairwise(bounds_of(pieces.counts)), strict=True):
        cut = first + prompt_tokens
        while cut < stop and pieces.start[cut] < pieces.end[cut - 1]:
            cut += 1
        if (last := cut + new_tokens) <= stop:
            at, end = pieces.end[[cut - 1, last - 1]]
            cases.append(_Case(text[:at], pieces.ids[first:cut], text[at:end], pieces.ids[cut:last]))
    if len(cases) < _FEWEST_PROMPTS:
        raise LogprobeError(
            f"A sweep needs {_FEWEST_PROMPTS} texts of {prompt_tokens + new_tokens} tokens or more, and there are "
            f"{len(cases)}. Give more, or cut a long file into texts with split=."
        )
    return cases


def _jackknifed(rows: list[Ints], judged: pd.DataFrame, frequent: Ints) -> tuple[pd.Series, pd.Series]:
    """Each measure and its standard error over prompts. A bootstrap's repeated prompts would count as repeated text."""

    def measures(kept: Ints) -> dict[str, float]:
        nats = -judged.logprob.iloc[kept].sum() / max(1, judged.n_scored.iloc[kept].sum())
        return diversity([rows[i] for i in kept], frequent) | {"perplexity": nats}

    every = np.arange(len(rows))
    n = min(_GROUPS, len(rows))
    partial = pd.DataFrame([measures(every[every % n != group]) for group in range(n)])
    return pd.Series(measures(every)), partial.std(ddof=0) * (n - 1) ** 0.5


def _table(measured: list[tuple[pd.Series, pd.Series]], n_prompts: int) -> pd.DataFrame:
    values = pd.DataFrame([value for value, _ in measured])
    errors = pd.DataFrame([error for _, error in measured])
    margins = errors * stdtrit(min(_GROUPS, n_prompts) - 1, 0.975)
    columns = {}
    for name in values:
        for suffix, sign in (("", 0), ("_low", -1), ("_high", 1)):
            figure = values[name] + sign * margins[name]
            if name == "perplexity":
                figure = exp(figure)
            elif name != "zipf_slope":  # the others are shares
                figure = figure.clip(0, 1)
            columns[name + suffix] = figure
    # In standard errors of a difference. Quality weighs as much as all the measures of diversity together.
    variances = errors.iloc[0] ** 2 + (errors.iloc[1:] ** 2).median() + 1e-12
    squares = (values - values.iloc[0]) ** 2 / variances
    distance = ((squares.drop(columns="perplexity").mean(axis=1) + squares.perplexity) / 2) ** 0.5
    return pd.DataFrame(columns).assign(distance=distance)


def _summary(table: pd.DataFrame, n_prompts: int) -> dict[str, Any]:
    best = {method: own.loc[own.distance.idxmin()] for method, own in table.groupby("method")}

    def described(row: pd.Series) -> str:
        return f"distinct-1 {row.distinct_1:.3f}, perplexity {number(row.perplexity)}"

    scale = best["bias_scale"]
    rival = best.get("temperature")
    sentence = (
        f"Of the bias scales, {scale.value:g} comes closest to the human text ({described(scale)}, against "
        f"{described(best['human'])}), at a distance of {scale.distance:.1f} standard errors."
    )
    if rival is not None:
        lead = scale.distance - rival.distance
        outcome = "does better" if lead > 0 else "does worse"
        if abs(lead) < 1:
            outcome = "does about as well"
        sentence += f" The closest temperature, {rival.value:g}, {outcome}: {rival.distance:.1f} ({described(rival)})."
    temperature = None if rival is None else float(rival.value)
    return {"n_prompts": n_prompts, "bias_scale": float(scale.value), "temperature": temperature, "sentence": sentence}
