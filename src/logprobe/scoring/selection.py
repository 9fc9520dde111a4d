"""The order in which a masked model analyses each text's tokens. A run takes a share from its front."""

import numpy as np

from logprobe.backends.model import Model
from logprobe.plans import sampling
from logprobe.plans.masks import plan_draws
from logprobe.plans.plan import Plan
from logprobe.ragged import Floats, Ints
from logprobe.scoring.options import Options, framing_of
from logprobe.tokens.encoding import Encoded

_FIRST_PASS_DRAWS = 4


def first_pass(model: Model, encoded: Encoded, texts: list[str], options: Options) -> Plan:
    """For `adaptive`: hide a quarter of the tokens at a time, which scores them all roughly in four passes."""
    order = sampling.order(texts, encoded.bounds, encoded.own, options.seed)
    token = np.flatnonzero(encoded.own)
    return plan_draws(encoded.ids, encoded.bounds, token, order[token] % _FIRST_PASS_DRAWS, framing_of(model, options))


def selection_order(encoded: Encoded, texts: list[str], options: Options, rough: Floats | None = None) -> Ints:
    """Each token's place in its text's order, from 0. `rough` has the first pass's log-probability of each token."""
    priority = None
    if options.select == "content":
        priority = _rarity(encoded, texts)
    elif options.select == "adaptive":
        assert rough is not None
        priority = -rough.round(2)  # so that rounding in another batch doesn't reorder them
    return sampling.order(texts, encoded.bounds, encoded.own, options.seed, priority)


def _rarity(encoded: Encoded, texts: list[str]) -> Floats:
    """How rare each token's word is, by the tokenizer's own record of frequency.

    Vocabularies are built from the commonest strings on, so a higher id is rarer, and a word that needs several
    tokens is rarer still. That puts function words late in any language, without a list of them. Punctuation is last.
    """
    spans = zip(encoded.text.tolist(), encoded.start.tolist(), encoded.end.tolist(), strict=True)
    lettered = np.array([any(map(str.isalnum, texts[text][start:end])) for text, start, end in spans], bool)
    return np.bincount(encoded.word, np.log(encoded.ids + 2.0) * lettered)[encoded.word] * lettered
