"""Choose the tokens that a masked run analyses. A text's choice depends on the seed and on that text alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from logprobe.core.arrays import Bools, Floats, Ints, owners

DRAWS = 10


def sampling_order(
    texts: Sequence[str], bounds: Ints, eligible: Bools, seed: int, priority: Floats | None = None
) -> Ints:
    """Return each eligible token's place in its text, by falling priority and else at random. The others get -1."""
    place = np.full(len(eligible), -1)
    for tokens, bits in _seeded_texts(texts, bounds, eligible, seed):
        deck = _shuffle(tokens, bits)
        if priority is not None:
            deck = deck[np.argsort(-priority[deck], kind="stable")]
        place[deck] = np.arange(len(deck))
    return place


def first_share(place: Ints, bounds: Ints, share: float) -> Bools:
    """Return which tokens are among the first ⌈share · n⌉ of their text."""
    text = owners(np.diff(bounds))
    n_eligible = np.bincount(text[place >= 0], minlength=len(bounds) - 1)
    counts = [_count(share, n) for n in n_eligible.tolist()]
    return (place >= 0) & (place < np.array(counts, np.int64)[text])


def draw_masks(texts: Sequence[str], bounds: Ints, eligible: Bools, share: float, seed: int) -> tuple[Ints, Ints]:
    """Return (token, draw) pairs for ten draws of ⌈share · n⌉ tokens from each text.

    Draws are dealt from a shuffled deck, which is shuffled again when it runs out. Each draw is a uniform sample, and
    together they cover the text more evenly than independent ones would.
    """
    token = [np.empty(0, np.int64)]
    draw = [np.empty(0, np.int64)]
    for tokens, bits in _seeded_texts(texts, bounds, eligible, seed):
        size = _count(share, len(tokens))
        dealt = len(tokens)
        for number in range(DRAWS):
            if dealt >= len(tokens):
                deck = _shuffle(tokens, bits)
                dealt = 0
            token.append(deck.take(np.arange(dealt, dealt + size), mode="wrap"))
            draw.append(np.full(size, number))
            dealt += size
    return np.concatenate(token), np.concatenate(draw)


def _seeded_texts(
    texts: Sequence[str], bounds: Ints, eligible: Bools, seed: int
) -> Iterator[tuple[Ints, np.random.PCG64]]:
    """Yield each text's eligible tokens, with a random generator that its string and the seed decide."""
    for text, first, stop in zip(texts, bounds[:-1], bounds[1:], strict=True):
        tokens = first + np.flatnonzero(eligible[first:stop])
        if len(tokens):
            digest = hashlib.blake2b(f"{seed}:{text}".encode(), digest_size=16).digest()
            yield tokens, np.random.PCG64(int.from_bytes(digest))


def _shuffle(tokens: Ints, bits: np.random.PCG64) -> Ints:
    # NumPy keeps a bit generator's raw stream fixed between releases, but not its shuffles.
    return tokens[np.argsort(bits.random_raw(len(tokens)), kind="stable")]


def _count(share: float, n: int) -> int:
    return max(1, math.ceil(round(share * n, 9)))  # 0.07 × 100 is 7.000000000000001 in floating point
