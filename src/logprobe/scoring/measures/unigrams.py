"""How often each of a model's tokens occurs in a corpus."""

import hashlib
from dataclasses import dataclass

import numpy as np

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import Backend

FEWEST_TOKENS = 200


@dataclass(frozen=True, eq=False, repr=False)
class Unigrams:
    """What `logprobe.unigrams` returns.

    Attributes:
        counts: For each token id.
    """

    counts: Ints
    _vocabulary: str  # its fingerprint

    @property
    def logprobs(self) -> Floats:
        """For each token id. Every count is raised by one, so that an unseen token is not impossible."""
        return np.log((self.counts + 1) / (self.counts.sum() + len(self.counts)))

    def __repr__(self) -> str:
        return f"Unigrams({self.counts.sum():,} tokens, {np.count_nonzero(self.counts):,} different)"


def corpus_of(unigrams: Unigrams) -> str:
    """For settings."""
    digest = hashlib.blake2b(unigrams.counts.tobytes(), digest_size=4).hexdigest()
    return f"a corpus of {unigrams.counts.sum():,} tokens ({digest})"


def counted(backend: Backend, ids: Ints) -> Unigrams:
    if len(ids) < FEWEST_TOKENS:
        raise LogprobeError(
            f"The corpus has {len(ids):,} tokens, which is too few for frequencies. "
            f"Give at least {FEWEST_TOKENS}, and better 50,000 or more."
        )
    return Unigrams(np.bincount(ids, minlength=backend.vocabulary.size), backend.vocabulary.fingerprint)


def checked_unigrams(unigrams: object, backend: Backend) -> Unigrams:
    if not isinstance(unigrams, Unigrams):
        raise LogprobeError("unigrams takes counts, not a corpus. Pass logprobe.unigrams(model, corpus).")
    if unigrams._vocabulary != backend.vocabulary.fingerprint:
        raise LogprobeError(f"The unigrams were counted with another tokenizer. Count them again with {backend.name}.")
    return unigrams
