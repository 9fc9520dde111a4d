"""Whether a model is better or worse than the first, and when no such verdict would be fair."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.comparing.difference import Stretches, pooled_differences
from logprobe.core.wording import number
from logprobe.results.scores import Scores, has_gaps

NOT_COMPARABLE = "not comparable"
_ROUNDING = 1e-5  # bits per byte
_STRAY = 2e-5  # a share of the text: at 32 bits each, so few characters move a figure by less than 0.001
_DIFFERENCE = ["delta_bits_per_byte", "ci_low", "ci_high"]


def advantage(own: Scores, other: Scores) -> str:
    """Return why a model is spared some of what the other is charged for, or "" if it is not."""
    if has_gaps(own.texts, own.tokens).any():
        return "its server gave no value for the tokens that it found least likely"
    n_unknown = own.summary["n_unknown"]
    lost = [each.settings.get("share_lost") for each in (own, other)]
    if max(lost[0] or 0, n_unknown / max(own.summary["n_bytes"], 1)) <= _STRAY:
        return ""
    # A corpus run takes its samples otherwise, and an older run has none.
    tokenizers = {_tokenizer_of(each.settings) for each in (own, other)}
    is_lost_alike = (lost[0] == lost[1] is not None) or (len(tokenizers) == 1 and lost[1] != 0)
    if is_lost_alike and n_unknown == other.summary["n_unknown"]:
        return ""
    return "its tokenizer drops or changes part of the text, so it predicts an easier one"


def _tokenizer_of(settings: dict[str, Any]) -> Any:
    return (settings.get("identity") or {}).get("tokenizer") or settings["fingerprint"]["vocabulary"]


def advantages(scores: list[Scores]) -> list[tuple[str, str]]:
    """Return for each model its advantage over the first, and the first one's over it."""
    return [("", "")] + [(advantage(each, scores[0]), advantage(scores[0], each)) for each in scores[1:]]


def ranks(bits_per_byte: pd.Series, unfair: list[tuple[str, str]]) -> pd.Series:
    """Return each model's rank. One that has an advantage comes after all that have none."""
    has_one = [any(firsts for _, firsts in unfair), *(bool(own) for own, _ in unfair[1:])]
    keys = list(zip(has_one, bits_per_byte, strict=True))
    return pd.Series([1 + sum(other < key for other in keys) for key in keys])


def judged(stretches: Stretches, figures: pd.DataFrame) -> pd.DataFrame:
    """Return the figures on which verdicts and limits rest.

    After a start token, every text's first token comes from one and the same prediction. Where that one prediction
    makes most of a difference, the model is judged by the other tokens.
    """
    first = stretches.follows_start
    if not (first.sum() > 1 and first.mean() < 0.25):
        return figures
    with np.errstate(invalid="ignore", divide="ignore"):
        is_mostly_first = stretches.delta[first].sum(0) / stretches.delta.sum(0) > 0.5
    if not is_mostly_first.any():
        return figures
    figures = figures.copy()
    later, _ = pooled_differences(stretches.of(np.flatnonzero(~first)))
    figures.loc[is_mostly_first, _DIFFERENCE] = later.loc[is_mostly_first, _DIFFERENCE]
    return figures


def verdict_of(figures: Any, unfair: tuple[str, str]) -> str:
    """Return the verdict on a row of `judged`. A model can't win by an advantage, but it can lose in spite of one."""
    delta = figures.delta_bits_per_byte
    own, firsts = unfair
    if np.isinf(delta) or figures.ci_low > _ROUNDING or figures.ci_high < -_ROUNDING:
        if delta > 0:
            return NOT_COMPARABLE if firsts else "worse"
        return NOT_COMPARABLE if own else "better"
    if own or firsts:
        return NOT_COMPARABLE
    is_impossible = np.isinf(figures.bits_per_byte)
    return "too little text" if np.isnan(figures.ci_low) and not is_impossible else "no clear difference"


def verdict(models: pd.DataFrame, i: int, decisive: pd.Series, unfair: tuple[str, str]) -> tuple[str, str]:
    """Return a word or three on model i against the first, and a sentence. `decisive` is its row of `judged`."""
    first = models.iloc[0]
    own = models.iloc[i]
    if i == 0:
        return "reference", f"{own.model} needs {number(own.bits_per_byte)} bits per byte."
    delta = decisive.delta_bits_per_byte
    names = f"{own.model} and {first.model}"
    interval = "" if np.isnan(decisive.ci_low) else f" (95% interval {decisive.ci_low:+.2g} to {decisive.ci_high:+.2g})"
    relative = f", or {delta / first.bits_per_byte:+.1%}" if 0 < first.bits_per_byte < np.inf else ""
    amount = f"{delta:+.2g} bits per byte{interval}{relative}"
    word = verdict_of(decisive, unfair)
    if word == NOT_COMPARABLE:
        return word, why_not_comparable(first.model, own.model, unfair)
    if not np.isfinite(delta):
        culprits = " and ".join(row.model for row in (first, own) if np.isinf(row.bits_per_byte))
        sentence = f"A token of this text is impossible for {culprits}, so its bits per byte are infinite."
    elif word == "too little text":
        sentence = f"There is too little text to tell {names} apart: {amount}."
    elif word in ("better", "worse"):
        sentence = f"{own.model} predicts this text {word} than {first.model}: {amount}."
    elif own.delta_bits_per_byte == own.ci_low == own.ci_high == 0:
        sentence = f"{names} give the very same scores."
    else:
        sentence = f"There is no clear difference between {names}: {amount}."
    if np.isfinite(delta) and delta != own.delta_bits_per_byte:
        sentence += (
            " That is without the texts' first tokens, which are one prediction over and over. With them it is "
            f"{own.delta_bits_per_byte:+.2g}."
        )
    if not np.isnan(own.kl):
        sentence += (
            f" Their mean KL is {number(own.kl)} nats, and they agree on {own.top1_agreement:.1%} of top tokens."
        )
    return word, sentence


def why_not_comparable(first: str, own: str, unfair: tuple[str, str]) -> str:
    name, reason = (own, unfair[0]) if unfair[0] else (first, unfair[1])
    return f"{own} can't be compared with {first} on this text. {name} has an advantage: {reason}."
