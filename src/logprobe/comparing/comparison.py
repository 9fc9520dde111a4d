"""The result of `logprobe.compare`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.comparing.difference import pooled_differences, verdict
from logprobe.display.charts import saved_figure
from logprobe.display.page import framed
from logprobe.display.palette import Look
from logprobe.errors import LogprobeError
from logprobe.files.writing.atomic import write_text
from logprobe.ragged import Floats
from logprobe.scores.conditions import require_whole
from logprobe.scores.page import saved_page, versus_data
from logprobe.scores.scores import NOTEBOOK_TOKENS, AnyPath, Scores, tables_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AROUND = 40  # characters shown before a word
_KL_LEVELS = {"kl_median": 0.5, "kl_p90": 0.9, "kl_p99": 0.99, "kl_p999": 0.999, "kl_max": 1}


@dataclass(frozen=True)
class Divergence:
    """For each token of a model that shares the first one's vocabulary. NaN where it is unscored."""

    kl: Floats
    agrees: Floats  # 1 where both have the same likeliest token


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `logprobe.compare` returns. Every difference is a later model's figure minus the first one's.

    Attributes:
        models: A row for each model, in the order given. docs/comparing.md lists the columns.
        texts: A row for each later model and text.
        words: A row for each later model and word.
        tokens: A row for each token of each later model that shares the first one's vocabulary.
        summary: A `sentence` that says what it shows, the `best` model, and what was `resampled`.
        scores: Each model's own `Scores`.
    """

    models: pd.DataFrame
    texts: pd.DataFrame
    words: pd.DataFrame
    tokens: pd.DataFrame
    summary: dict[str, Any]
    scores: list[Scores]

    def disagreements(self, n: int = 10) -> pd.DataFrame:
        """The n rows of `words` that differ most, with the text `before` each. None shares a token with another."""
        words = self.words[~self.words.straddles].dropna(subset="delta_bits")
        top = words.loc[words.delta_bits.abs().nlargest(n).index].reset_index(drop=True)
        texts = self.scores[0].texts.text
        before = [texts[i][max(0, at - _AROUND) : at] for i, at in zip(top.text_id, top.start, strict=True)]
        top.insert(top.columns.get_loc("word"), "before", before)
        return top

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """The differences with their intervals, and the spread of KL. `path` may end in png, svg or pdf."""
        from logprobe.comparing import plots

        kl = {str(name): own.kl.dropna().to_numpy() for name, own in self.tokens.groupby("model")}
        return saved_figure(plots.differences(self.models, kl), path)

    def to_html(self, path: AnyPath) -> None:
        """Write the viewer with the texts coloured by difference, as one file that works offline."""
        write_text(path, self._page())

    def _page(self, most_tokens: int | None = None) -> str:
        first = self.scores[0]
        versus = [versus_data(self.models, i, self.scores[i].words) for i in range(1, len(self.scores))]
        name = self.models.model[0].removesuffix(f" ({first.settings['dtype']})")
        settings = first.settings | {"model": name}
        return saved_page(tables_of(first), first.summary, settings, Look(), most_tokens, versus)

    def _repr_html_(self) -> str:
        return framed(self._page(NOTEBOOK_TOKENS))

    def __repr__(self) -> str:
        return f"Comparison({self.summary['sentence']})"


def compared(scores: list[Scores], divergences: dict[int, Divergence]) -> Comparison:
    check_comparable([each.settings for each in scores])
    _check_texts(scores)
    names = labels([each.settings for each in scores])
    first = scores[0]
    figures, by_text, resampled, from_start = pooled_differences(scores)
    rank = figures.bits_per_byte.rank(method="min").astype(int)
    models = pd.DataFrame({"model": names, "rank": rank}).join(figures)
    tokens = {i: _token_rows(first.tokens, scores[i].tokens, each) for i, each in divergences.items()}
    nothing = _token_rows(first.tokens[:0], first.tokens[:0], Divergence(np.empty(0), np.empty(0)))
    models = models.join(pd.DataFrame([_divergence_figures(tokens.get(i, nothing)) for i in range(len(scores))]))
    if tokens:
        models.loc[0, ["kl", "top1_agreement"]] = 0.0, 1.0
    for name in ("perplexity", "n_tokens", "n_unknown"):
        models[name] = [each.summary[name] for each in scores]
    verdicts = [verdict(models, i, from_start[i]) for i in range(len(scores))]
    models["verdict"], models["sentence"] = zip(*verdicts, strict=True)

    def stacked(tables: dict[int, pd.DataFrame]) -> pd.DataFrame:
        by_name = {names[i]: table for i, table in tables.items()}
        return pd.concat(by_name, names=["model"]).reset_index(0).reset_index(drop=True)

    later = range(1, len(scores))
    summary = {
        "best": names[int(models.bits_per_byte.idxmin())],
        "resampled": resampled,
        "sentence": " ".join(models.sentence[1:]),
    }
    return Comparison(
        models,
        stacked({i: _text_rows(first.texts, by_text[:, 0], by_text[:, i]) for i in later}),
        stacked({i: _word_rows(first.words, scores[i].words) for i in later}),
        stacked(tokens or {0: nothing}),
        summary,
        scores,
    )


def check_kinds(settings: list[dict[str, Any]]) -> None:
    kinds = {each["kind"]: each["model"] for each in settings}
    if len(kinds) > 1:
        raise LogprobeError(
            f"{kinds['masked']} is masked, and its pseudo-likelihood can't be ranked against the true likelihood of "
            f"{kinds['causal']}. Compare models of one kind, or use logprobe pairs."
        )


def check_comparable(settings: list[dict[str, Any]]) -> None:
    check_kinds(settings)
    for each in settings:
        require_whole(each, "A comparison")
    for name in ("method", "eos", "chat", "context_hash"):
        if len({each.get(name) for each in settings}) > 1:
            raise LogprobeError(f"The runs differ in {name.removesuffix('_hash')}. Score them alike.")


def labels(settings: list[dict[str, Any]]) -> list[str]:
    """Each model's name, with what tells it from others of that name, and its dtype if they are not all alike."""

    def differ(runs: list[dict[str, Any]], key: str) -> bool:
        return len({run.get(key) for run in runs}) > 1

    names = []
    for own in settings:
        twins = [other for other in settings if other["model"] == own["model"]]
        details = [own["dtype"]] if differ(settings, "dtype") else []
        for key in ("revision", "temperature", "window", "bias_scale"):
            if differ(twins, key):
                details.append(f"{key} {own.get(key)!s:.8}")
        suffix = f" ({', '.join(details)})" if details else ""
        names.append(own["model"] + suffix)
    return [name if names.count(name) == 1 else f"{name} #{i + 1}" for i, name in enumerate(names)]


def _check_texts(scores: list[Scores]) -> None:
    first = scores[0]
    for other in scores[1:]:
        if len(first.texts) != len(other.texts):
            problem = f"one has {len(first.texts):,} texts and another {len(other.texts):,}"
        elif (differs := first.texts.text != other.texts.text).any():
            problem = f"text {differs.idxmax()} differs"
        elif not first.words[["start", "end"]].equals(other.words[["start", "end"]]):
            problem = "they are cut into words differently"
        else:
            continue
        raise LogprobeError(f"The runs can't be compared: {problem}. Score the same input with each model.")


def _text_rows(texts: pd.DataFrame, first: Floats, other: Floats) -> pd.DataFrame:
    rows = texts[["text_id", "text"]]
    return rows.assign(bits_per_byte_first=first, bits_per_byte=other, delta_bits_per_byte=other - first)


def _word_rows(first: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    return first[["text_id", "word_index", "word", "start", "end"]].assign(
        straddles=first.straddles | other.straddles,
        surprisal_bits_first=first.surprisal_bits,
        surprisal_bits=other.surprisal_bits,
        delta_bits=other.surprisal_bits - first.surprisal_bits,
    )


def _token_rows(first: pd.DataFrame, other: pd.DataFrame, divergence: Divergence) -> pd.DataFrame:
    return first[["text_id", "token", "token_id", "start", "end"]].assign(
        logprob_first=first.logprob,
        logprob=other.logprob,
        delta_probability=np.exp(other.logprob) - np.exp(first.logprob),
        kl=divergence.kl,
        top1_agrees=pd.array(divergence.agrees, "boolean"),
    )


def _divergence_figures(tokens: pd.DataFrame) -> dict[str, float]:
    is_finite = tokens.kl.max() < np.inf
    interpolation = "linear" if is_finite else "higher"
    return {
        "kl": tokens.kl.mean(),
        **{name: tokens.kl.quantile(level, interpolation) for name, level in _KL_LEVELS.items()},
        "top1_agreement": tokens.top1_agrees.astype(float).mean(),
        "delta_probability": tokens.delta_probability.mean(),
        "delta_probability_rms": (tokens.delta_probability**2).mean() ** 0.5,
    }
