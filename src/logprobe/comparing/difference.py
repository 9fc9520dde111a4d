"""How much better one model predicts the same texts than another, whatever their tokenizers."""

from functools import reduce

import numpy as np
import pandas as pd

from logprobe.display.figures import number
from logprobe.errors import LogprobeError
from logprobe.ragged import Floats, Ints, bounds_of, changes
from logprobe.scores.intervals import bootstrap_interval, resampled, units_of
from logprobe.scores.scores import Scores
from logprobe.text.characters import Characters

_ROUNDING = 1e-5  # bits per byte


def pooled_differences(scores: list[Scores]) -> tuple[pd.DataFrame, Floats, str, Floats]:
    """Each model's bits per byte and paired difference from the first; the same [texts, models]; what was resampled;
    and the share of each difference that is owed to the prediction after the start token."""
    text, n_bytes, bits = _shared_stretches(scores)
    if not n_bytes.sum():
        raise LogprobeError("No text has anything that all the models scored. Give longer texts.")
    unit, over = units_of(text)
    with np.errstate(invalid="ignore", divide="ignore"):  # an empty text, or an impossible token
        total = bits.sum(0) / n_bytes.sum()
        delta = bits - bits[:, :1]
        draws, n_units = resampled(np.column_stack([n_bytes, delta]), unit)
        low, high = np.array([bootstrap_interval(column / draws[:, 0], n_units) for column in draws.T[1:]]).T
        sums = np.column_stack([np.bincount(text, each, len(scores[0].texts)) for each in (n_bytes, *bits.T)])
        figures = {"bits_per_byte": total, "delta_bits_per_byte": total - total[0], "ci_low": low, "ci_high": high}
        return pd.DataFrame(figures), sums[:, 1:] / sums[:, :1], over, _from_start(scores, text, delta)


def _from_start(scores: list[Scores], text: Ints, delta: Floats) -> Floats:
    first = changes(text)
    all_alike = all(s.settings["bos"] and not any(map(s.settings.get, ("context_hash", "chat"))) for s in scores)
    if all_alike and first.sum() > 1 and first.mean() < 0.25:
        return delta[first].sum(0) / delta.sum(0)
    return np.zeros(len(scores))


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
    direction = "worse" if delta > 0 else "better"
    word = "no clear difference"
    if not np.isfinite(delta):
        if np.isinf(delta):
            word = direction
        culprits = " and ".join(row.model for row in (first, own) if np.isinf(row.bits_per_byte))
        sentence = f"A token of this text is impossible for {culprits}, so its bits per byte are infinite."
    elif np.isnan(own.ci_low):
        word = "too little text"
        sentence = f"There is too little text to tell {names} apart: {amount}."
    elif own.ci_low > _ROUNDING or own.ci_high < -_ROUNDING:
        word = direction
        sentence = f"{own.model} predicts this text {word} than {first.model}: {amount}."
        if from_start > 0.5:
            sentence += (
                " Most of that is in the texts' first tokens, which are one prediction over and over, so check it "
                "without a start token (--no-bos)."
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


def _shared_stretches(scores: list[Scores]) -> tuple[Ints, Ints, Floats]:
    """Cut the texts wherever every tokenizer cuts them, and keep the stretches that every model scored.

    Returns each one's text, its bytes, and its bits [stretches, models].
    """
    texts = scores[0].texts
    characters = Characters(texts.text.tolist())
    stops = characters.base + characters.lengths
    ends = []
    for each in scores:
        text = each.tokens.text_id.to_numpy()
        end = each.tokens.end.to_numpy() + characters.base[text]
        is_last = np.roll(changes(text), -1)
        # The last token takes whatever the tokenizer dropped after it, and a token of no width joins the next.
        ends.append(np.where(is_last, stops[text], np.maximum(end, characters.base[text] + 1)))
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
    return text[scored], n_bytes[scored], bits[scored]
