"""How much better one model predicts the same texts than another, whatever their tokenizers."""

from dataclasses import dataclass, fields, replace
from functools import reduce

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, changes, numbered
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.statistics import bootstrap_interval, resampled, resampling_units
from logprobe.inputs.characters import Characters
from logprobe.results.scores import Scores, items_of
from logprobe.results.settings import Settings


@dataclass(frozen=True)
class Stretches:
    """The texts, cut wherever every tokenizer cuts them, as far as every model has scored them."""

    text: Ints
    n_bytes: Ints
    bits: Floats  # [stretches, models]
    follows_start: Bools  # nothing but a start token comes before it
    item: Ints  # a number that its text shares with those that are the same, and have the same context

    def take(self, chosen: Ints) -> "Stretches":
        return Stretches(*(getattr(self, each.name)[chosen] for each in fields(self)))

    def merge_copies(self) -> "Stretches":
        """Return the stretches with each copy of a text added to its original, since a copy is no further evidence."""
        if (self.item == self.text).all():
            return self
        place = np.arange(len(self.text)) - np.searchsorted(self.text, self.text)
        _, first, index = np.unique(self.item * len(place) + place, return_index=True, return_inverse=True)
        bits = np.column_stack([np.bincount(index, own) for own in self.bits.T]).astype(float)
        n_bytes = np.bincount(index, self.n_bytes).astype(np.int64)
        return replace(self.take(first), text=self.item[first], n_bytes=n_bytes, bits=bits)

    @property
    def delta(self) -> Floats:
        with np.errstate(invalid="ignore"):  # an impossible token
            return self.bits - self.bits[:, :1]


def pooled_differences(stretches: Stretches) -> tuple[pd.DataFrame, str]:
    """Return each model's bits per byte and paired difference from the first, and what was resampled."""
    names = ["bits_per_byte", "delta_bits_per_byte", "ci_low", "ci_high"]
    if not stretches.n_bytes.sum():
        return pd.DataFrame(np.nan, range(stretches.bits.shape[1]), names), "texts"
    stretches = stretches.merge_copies()
    unit, over = resampling_units(stretches.text)
    with np.errstate(invalid="ignore", divide="ignore"):  # an empty text, or an impossible token
        total = stretches.bits.sum(0) / stretches.n_bytes.sum()
        draws, n_units = resampled(np.column_stack([stretches.n_bytes, stretches.delta]), unit)
        low, high = np.array([bootstrap_interval(column / draws[:, 0], n_units) for column in draws.T[1:]]).T
        return pd.DataFrame(dict(zip(names, (total, total - total[0], low, high), strict=True))), over


def bits_per_byte_by_text(stretches: Stretches, n_texts: int) -> Floats:
    """Return the bits per byte as an array [texts, models]."""
    n_bytes = np.bincount(stretches.text, stretches.n_bytes, n_texts)
    bits = np.column_stack([np.bincount(stretches.text, own, n_texts) for own in stretches.bits.T])
    return bits / np.where(n_bytes > 0, n_bytes, np.nan)[:, None]


def shared_stretches(scores: list[Scores]) -> Stretches:
    """Return the stretches of text that all the runs have scored, with what each cost."""
    has_tokens = all(len(each.tokens) for each in scores)
    text, n_bytes, bits = _by_tokens(scores) if has_tokens else _whole_texts(scores)
    if not n_bytes.sum():
        raise LogprobeError("No text has anything that all the models scored. Give longer texts.")
    runs = [Settings.of(each.settings) for each in scores]
    start_alone = all(run.bos and not run.context_hash and not run.chat for run in runs)
    first = scores[0]
    hides_contexts = runs[0].context_hash and not {"contexts", "media"} & first.tables.keys()  # as a corpus run does
    item = np.arange(len(first.texts)) if hides_contexts else numbered(items_of(first))
    return Stretches(text, n_bytes, bits, changes(text) & (start_alone and has_tokens), item[text])


def _whole_texts(scores: list[Scores]) -> tuple[Ints, Ints, Floats]:
    """Take whole texts, for a corpus run that has only totals. Those can be compared if they cover the same bytes."""
    bits = np.column_stack([-each.texts.logprob / np.log(2) for each in scores])
    texts = [each.texts for each in scores]
    covered = np.column_stack(
        [(-own.logprob / np.log(2) / own.bits_per_byte).round().fillna(own.n_bytes) for own in texts]
    )
    is_scored = ~np.isnan(bits).any(1)
    is_alike = np.ptp(covered, axis=1) == 0
    if n_unlike := (is_scored & ~is_alike).sum():
        wording = "The runs have not scored the same bytes of {count:text}, so those are left out."
        warn(wording, kind="different bytes", count=int(n_unlike))
    text = np.flatnonzero(is_scored & is_alike)
    return text, covered[text, 0].astype(np.int64), bits[text]


def _by_tokens(scores: list[Scores]) -> tuple[Ints, Ints, Floats]:
    """Return each stretch's text, bytes and bits, cutting wherever all the tokenizers end a token."""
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
    return text[scored], n_bytes[scored], bits[scored]
