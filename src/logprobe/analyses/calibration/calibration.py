"""`logprobe.fit_length`, and the calibration that it makes. docs/length.md describes the file's format."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.analyses.calibration.length import LengthCurve, fit_by_length, fit_by_position
from logprobe.core.errors import LogprobeError, first_line, warn
from logprobe.core.statistics import exp
from logprobe.core.wording import number, plural
from logprobe.engine.identity import describe_changes, describe_model_changes
from logprobe.io.versions import read_versioned
from logprobe.io.writing.atomic import write_text
from logprobe.io.writing.ledger import note_input
from logprobe.results.base import AnyPath
from logprobe.results.display.drawing import save_figure
from logprobe.results.runs import is_pseudo, require_whole
from logprobe.results.scores import Scores
from logprobe.scoring.job import Job, Measure, Summary, Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, VERSION = "logprobe.length", 1


class Calibration:
    """What a model's perplexity usually is at each length. `logprobe.fit_length` makes one.

    Attributes:
        summary: `n_texts`, `shortest` and `longest` (the fitted range, in tokens), `perplexity` and a `sentence`.
        settings: The model and the options that scores must share with the reference.
    """

    summary: dict[str, Any]
    settings: dict[str, Any]

    def __init__(self, curve: LengthCurve, n_texts: int, settings: dict[str, Any]) -> None:
        self._curve = curve
        self.settings = settings
        usual = self.curve.set_index("n_tokens").perplexity
        short, long = usual[usual.index >= min(8, usual.index[-1])].index[[0, -1]]
        self.summary = {
            "n_texts": n_texts,
            "shortest": curve.shortest,
            "longest": curve.longest,
            "perplexity": float(exp(curve.level)),
            "sentence": f"A usual text has perplexity {number(usual[short])} at {plural(short, 'token')} and "
            f"{number(usual[long])} at {long:,}. Adjusted, it has {number(exp(curve.level))} at every length.",
        }

    @property
    def curve(self) -> pd.DataFrame:
        """By `n_tokens`: the usual `perplexity`, the range that holds 95% of texts, and their `spread` in nats a token.

        For a causal model, `position_surprisal_bits` is the expected surprisal of the token at that position.
        """
        curve = self._curve
        low, high = np.quantile(curve.quantiles, [0.025, 0.975], method="hazen")
        columns = {
            "n_tokens": curve.lengths.astype(np.int64),
            "perplexity": exp(curve.expected),
            "perplexity_low": exp(np.maximum(curve.expected + low * curve.spread, 0)),
            "perplexity_high": exp(curve.expected + high * curve.spread),
            "spread": curve.spread,
        }
        if curve.by_position is not None:
            columns["position_surprisal_bits"] = curve.by_position / np.log(2)
        table = pd.DataFrame(columns)
        inside = curve.covers(table.n_tokens.to_numpy())
        return table[inside].reset_index(drop=True) if inside.any() else table

    def apply(self, scores: Scores) -> pd.DataFrame:
        """`scores.texts`, with `perplexity_adjusted`, `percentile` among texts of that length, and `outside_fit`."""
        self._check(_as_scores(scores).settings)
        return self._applied(scores.texts)

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """The usual perplexity against length, and the range of 95% of texts. `path` may end in png, svg or pdf."""
        from logprobe.analyses.calibration import plots

        return save_figure(plots.by_length(self.curve, self.summary["perplexity"]), path)

    def save(self, path: AnyPath) -> None:
        """Write it as one JSON file, for `Calibration.open` and `calibration=` of `logprobe.score`."""
        head = {"format": FORMAT, "version": VERSION, "n_texts": self.summary["n_texts"], "settings": self.settings}
        write_text(path, json.dumps(head | {"curve": asdict(self._curve)}, default=np.ndarray.tolist) + "\n")

    @classmethod
    def open(cls, path: AnyPath) -> "Calibration":
        try:
            stored = read_versioned(Path(path).expanduser(), FORMAT, VERSION)
            fields: Any = {k: np.array(v, float) if isinstance(v, list) else v for k, v in stored["curve"].items()}
            return cls(LengthCurve(**fields), stored["n_texts"], stored["settings"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise LogprobeError(
                f"Can't read {path} as a length calibration ({first_line(error)}). "
                "Give a file that logprobe calibrate length wrote."
            ) from error

    def _check(self, settings: dict[str, Any]) -> None:
        require_whole(settings, "A length calibration")
        if changed := differences(self.settings, conditions_of(settings)):
            raise LogprobeError(
                f"The calibration doesn't hold for these scores: {changed}. Score as it was fitted, or fit another."
            )

    def _applied(self, texts: pd.DataFrame) -> pd.DataFrame:
        n, mean = _means(texts)
        outside = (n > 0) & ~self._curve.covers(n)
        if outside.any():
            warn(
                f"The calibration was fitted to {self._curve.shortest:,} to {self._curve.longest:,} tokens, and "
                f"the column outside_fit flags {plural(int(outside.sum()), 'text')} of another length, whose figures "
                "are rough. Fit it to texts of such lengths too."
            )
        return texts.assign(
            perplexity_adjusted=exp(self._curve.adjusted(n, mean)),
            percentile=self._curve.percentile(n, mean),
            outside_fit=outside,
        )

    def __repr__(self) -> str:
        return f"Calibration({self.settings['model']!r}: {self.summary['sentence']})"


def fit_length(reference: Scores) -> Calibration:
    """Learn how perplexity depends on length, from the scores of 20 or more texts like those that you will judge.

    A causal model is fitted by position, so long reference texts serve every shorter length. A masked model, or a run
    with `eos`, is fitted by length, so its reference needs texts of all the lengths that you will judge.
    """
    require_whole(_as_scores(reference).settings, "A length calibration")
    n, mean = _means(reference.texts)
    usable = np.isfinite(mean)
    if is_pseudo(reference.settings) or reference.settings["eos"]:  # a beginning has no end token
        curve = fit_by_length(n, mean)
    else:
        tokens = reference.tokens.dropna(subset="logprob")
        nats = -tokens.logprob.to_numpy()[usable[tokens.text_id]]
        curve = fit_by_position(n[usable], nats)
    return Calibration(curve, int(usable.sum()), conditions_of(reference.settings))


@dataclass(frozen=True)
class LengthAdjustment(Measure):
    option = "calibration"
    calibration: Calibration

    def check(self, job: Job) -> None:
        super().check(job)
        self.calibration._check(job.settings)

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        tables["texts"] = self.calibration._applied(tables["texts"])


def as_calibration(calibration: object) -> Calibration:
    if isinstance(calibration, str | os.PathLike):
        note_input(Path(calibration).expanduser())
        return Calibration.open(calibration)
    if not isinstance(calibration, Calibration):
        raise LogprobeError("calibration takes what logprobe.fit_length returns, or the path that it was saved to.")
    return calibration


def _as_scores(scores: object) -> Scores:
    if not isinstance(scores, Scores):
        raise LogprobeError(f"Pass what logprobe.score or logprobe.open returns, not a {type(scores).__name__}.")
    return scores


def _means(texts: pd.DataFrame) -> tuple[Any, Any]:
    n = texts.n_scored.to_numpy()
    return n, -texts.logprob.to_numpy() / np.maximum(n, 1)


_MODEL = ("model", "identity", "fingerprint")
_OPTIONS = ("kind", "dtype", "method", "window", "stride", "bos", "start_token", "eos", "temperature", "chat")


def conditions_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that change what a token costs."""
    from_columns = "one for each text" if settings.get("input", {}).get("context_column") else None
    return {name: settings.get(name) for name in (*_MODEL, *_OPTIONS)} | {
        "align": settings.get("align", "start"),
        "markers": settings.get("markers", False),
        "context": settings["context"] or from_columns,
        "start_token_source": settings.get("start_token_source"),
        "joiner": settings.get("joiner"),
        "bias": settings.get("bias"),
        "bias_source": settings.get("bias_source"),
        "bias_scale": settings.get("bias_scale", 1.0),
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, or "" if there are none. Another dtype gives other weights, which then needn't be mentioned."""
    changes = describe_changes({name: before[name] for name in before if name not in _MODEL}, now)
    if "start_token" not in before and now["kind"] == "causal" and now["start_token_source"] == "tokenizer":
        changes.append(f"a text now starts with {now['start_token']}, as its tokenizer starts it")
    if before["dtype"] != now["dtype"]:
        return "; ".join(changes)
    if before.get("identity") and now["identity"]:
        old = before["identity"]
        new = now["identity"]
    else:
        old = _by_fingerprint(before)
        new = _by_fingerprint(now)
    return "; ".join(describe_model_changes(old, new, before["model"], now["model"]) or changes)


def _by_fingerprint(settings: dict[str, Any]) -> dict[str, Any]:
    """Files of the first release hold no more."""
    fingerprint = settings.get("fingerprint") or {}
    return {"weights": fingerprint.get("weights"), "tokenizer": fingerprint.get("vocabulary")}
