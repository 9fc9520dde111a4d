"""How much better one model predicts the same texts than another, whatever their tokenizers."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from logprobe.display.figures import number, plural
from logprobe.errors import LogprobeError, warn
from logprobe.ragged import Floats, Ints, bounds_of, changes
from logprobe.scores.intervals import bootstrap_interval, resampled, units_of
from logprobe.scores.scores import Scores
from logprobe.text.characters import Characters

_ROUNDING = 1e-5  # bits per byte


@dataclass(frozen=True)
class Stretches:
    """The texts, cut wherever every tokenizer cuts them, as far as every model has scored them."""

    text: Ints
    n_bytes: Ints
    bits: Floats  # [stretches, models]

    def of(self, chosen: Ints) -> "Stretches":
        return Stretches(self.text[chosen], self.n_bytes[chosen], self.bits[chosen])

    @property
    def delta(self) -> Floats:
        with np.errstate(invalid="ignore"):  # an impossible token
            return self.bits - self.bits[:, :1]


def pooled_differences(stretches: Stretches) -> tuple[pd.DataFrame, str]:
    """Each model's bits per byte and paired difference from the first, and what was resampled."""
    names = ["bits_per_byte", "delta_bits_per_byte", "ci_low", "ci_high"]
    if not stretches.n_bytes.sum():
        return pd.DataFrame(np.nan, range(stretches.bits.shape[1]), names), "texts"
    unit, over = units_of(stretches.text)
    with np.errstate(invalid="ignore", divide="ignore"):  # an empty text, or an impossible token
        total = stretches.bits.sum(0) / stretches.n_bytes.sum()
        draws, n_units = resampled(np.column_stack([stretches.n_bytes, stretches.delta]), unit)
        low, high = np.array([bootstrap_interval(column / draws[:, 0], n_units) for column in draws.T[1:]]).T
        return pd.DataFrame(dict(zip(names, (total, total - total[0], low, high), strict=True))), over


def by_text(stretches: Stretches, n_texts: int) -> Floats:
    """Bits per byte, [texts, models]."""
    n_bytes = np.bincount(stretches.text, stretches.n_bytes, n_texts)
    bits = np.column_stack([np.bincount(stretches.text, own, n_texts) for own in stretches.bits.T])
    return bits / np.where(n_bytes > 0, n_bytes, np.nan)[:, None]


def share_from_start(scores: list[Scores], stretches: Stretches) -> Floats:
    """How much of each difference is owed to the prediction after the start token."""
    first = changes(stretches.text)
    all_alike = all(s.settings["bos"] and not any(map(s.settings.get, ("context_hash", "chat"))) for s in scores)
    if not (all_alike and first.sum() > 1 and first.mean() < 0.25):
        return np.zeros(len(scores))
    with np.errstate(invalid="ignore", divide="ignore"):
        return stretches.delta[first].sum(0) / stretches.delta.sum(0)


def verdict_of(figures: Any) -> str:
    """On a row of `pooled_differences`."""
    delta = figures.delta_bits_per_byte
    if np.isinf(delta) or figures.ci_low > _ROUNDING or figures.ci_high < -_ROUNDING:
        return "worse" if delta > 0 else "better"
    is_impossible = np.isinf(figures.bits_per_byte)
    return "too little text" if np.isnan(figures.ci_low) and not is_impossible else "no clear difference"


def verdict(models: pd.DataFrame, i: int, from_start: float) -> tuple[str, str]:
    """A word or three on model i against the first, and a sentence."""
    first = models.iloc[0]
    own = models.iloc[i]
    if i == 0:
        return "reference", f"{own.model} needs {number(own.bits_per_byte)} bits per byte."
    delta = own.delta_bits_per_byte
    names = f"{own.model} and {first.model}"
    interval = "" if np.isnan(own.ci_low) else f" (95% interval {own.ci_low:+.2g} to {own.ci_high:+.2g})"
    relative = f", or {delta / first.bits_per_byte:+.1%}" if 0 < first.bits_per_byte < np.inf else ""
    amount = f"{delta:+.2g} bits per byte{interval}{relative}"
    word = verdict_of(own)
    if not np.isfinite(delta):
        culprits = " and ".join(row.model for row in (first, own) if np.isinf(row.bits_per_byte))
        sentence = f"A token of this text is impossible for {culprits}, so its bits per byte are infinite."
    elif word == "too little text":
        sentence = f"There is too little text to tell {names} apart: {amount}."
    elif word in ("better", "worse"):
        sentence = f"{own.model} predicts this text {word} than {first.model}: {amount}."
        if from_start > 0.5:
            sentence += (
                " Most of that is in the texts' first tokens, which are one prediction over and over, so check it "
                "without a start token (bos=False)."
            )
    elif delta == own.ci_low == own.ci_high == 0:
        sentence = f"{names} give the very same scores."
    else:
        sentence = f"There is no clear difference between {names}: {amount}."
    if not np.isnan(own.kl):
        sentence += (
            f" Their mean KL is {number(own.kl)} nats, and they agree on {own.top1_agreement:.1%} of top tokens."
        )
    if own.n_unknown or first.n_unknown:
        sentence += " A tokenizer has no token for parts of the text, which flatters its model."
    return word, sentence


def shared_stretches(scores: list[Scores]) -> Stretches:
    stretches = _by_tokens(scores) if all(len(each.tokens) for each in scores) else _whole_texts(scores)
    if not stretches.n_bytes.sum():
        raise LogprobeError("No text has anything that all the models scored. Give longer texts.")
    return stretches


def _whole_texts(scores: list[Scores]) -> Stretches:
    """For a corpus run, which has only totals. Those can be compared if they are over the same bytes."""
    bits = np.column_stack([-each.texts.logprob / np.log(2) for each in scores])
    texts = [each.texts for each in scores]
    covered = np.column_stack(
        [(-own.logprob / np.log(2) / own.bits_per_byte).round().fillna(own.n_bytes) for own in texts]
    )
    is_scored = ~np.isnan(bits).any(1)
    is_alike = np.ptp(covered, axis=1) == 0
    if n_unlike := (is_scored & ~is_alike).sum():
        warn(f"The runs have not scored the same bytes of {plural(n_unlike, 'text')}, so those are left out.")
    text = np.flatnonzero(is_scored & is_alike)
    return Stretches(text, covered[text, 0].astype(np.int64), bits[text])


def _by_tokens(scores: list[Scores]) -> Stretches:
    texts = scores[0].texts
    characters = Characters(texts.text.tolist())
    stops = characters.base + characters.lengths
    ends = []
    for each in scores:
        text = each.tokens.text_id.to_numpy()
        end = each.tokens.end.to_numpy() + characters.base[text]
        is_last = np.roll(changes(text), -1)
        # The last token takes whatever the tokenizer dropped after it, and a token of no width joins the next.
        end = np.minimum(np.maximum(end, characters.base[text] + 1), stops[text])
        ends.append(np.where(is_last, stops[text], end))
    cuts = reduce(np.intersect1d, ends)
    text = characters.text_at(cuts)
    starts = np.where(changes(text), characters.base[text], np.roll(cuts, 1))
    n_bytes = characters.count_bytes(starts, cuts)
    # The line breaks that were put between a conversation's turns are not text.
    spacers = characters.count_bytes(characters.base, stops) - texts.n_bytes.to_numpy()
    last = bounds_of(np.bincount(text))[1:][np.unique(text)] - 1
    n_bytes[last] -= spacers[text[last]]

    columns = []
    for each, end in zip(scores, ends, strict=True):
        shared = np.isin(each.tokens.text_id, text)
        stretch = np.searchsorted(cuts, end[shared])
        columns.append(np.bincount(stretch, each.tokens.surprisal_bits[shared], len(cuts)))
    bits = np.column_stack(columns).astype(float)
    scored = ~np.isnan(bits).any(1)
    return Stretches(text[scored], n_bytes[scored], bits[scored])
