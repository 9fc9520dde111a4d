"""The word-boundary correction of Pimentel & Meister (2024).

Where tokens carry a leading space, a word's probability should include that the next token begins a new word.
"""

import numpy as np
import regex

from logprobe.core.arrays import Bools, Floats, Ints, changes
from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import Backend
from logprobe.inputs.arrangement import Arrangement, is_study
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.results.settings import ScoringOptions

_INSIDE_WORD, _OPENS_WORD, _END_OF_TEXT = range(3)
_ENDS_WORD = regex.compile(r"[\p{P}\r\n]")


def prefer_word_boundary(options: ScoringOptions, backend: Backend) -> ScoringOptions:
    """Return the options with the correction on, if the user has not said and the model can give it."""
    if options.word_boundary is not None:
        return options
    can_give = backend.kind != "masked" and backend.abilities.has("distribution")
    return options.replace(word_boundary=can_give and bool(backend.vocabulary.opens_word.any()))


def prefer_word_boundary_in_studies(
    options: ScoringOptions, backend: Backend, source: Arrangement | None
) -> ScoringOptions:
    """Return the options with the correction on by default, if the texts come from a table of words or stimuli."""
    return prefer_word_boundary(options, backend) if source is not None and is_study(source) else options


def boundary_classes(backend: Backend, word_boundary: bool | str = True) -> Ints:
    """Return each token's class: it continues a word, shows that one has ended, or ends the text."""
    classes = np.where(backend.vocabulary.opens_word, _OPENS_WORD, _INSIDE_WORD)
    if not classes.any():
        raise LogprobeError(
            f"No token of {backend.name} begins with a space, so its word scores need no correction. "
            "Leave word_boundary off.",
            kind="unused option",
            option="word_boundary",
        )
    if word_boundary == "punctuation":
        classes[_begins_with_punctuation(backend)] = _OPENS_WORD
    if backend.vocabulary.eos_id is not None:
        classes[backend.vocabulary.eos_id] = _END_OF_TEXT
    return classes


def _begins_with_punctuation(backend: Backend) -> Bools:
    """Return which tokens begin with punctuation or a line break. No special token or piece of a character does."""
    vocabulary = backend.vocabulary
    strings = vocabulary.decode(list(np.arange(vocabulary.size)[:, None]))
    begins = np.array([_ENDS_WORD.match(string) is not None for string in strings])
    begins[[number for number in vocabulary.special_ids if number < vocabulary.size]] = False
    return begins


def boundary_factors(
    encoded: Encoded, is_end: Bools, kept: Bools | slice, classes: Ints, mass: Floats
) -> tuple[Floats, Floats]:
    """Return the log of the correction for a word that begins at each kept token, and for one that ends there."""
    ending = mass[:, _END_OF_TEXT] if mass.shape[1] > _END_OF_TEXT else -np.inf
    with np.errstate(invalid="ignore"):  # NaN for the tokens that weren't read
        opening = np.logaddexp(mass[:, _OPENS_WORD], ending)
        continuing = np.logaddexp(mass[:, _INSIDE_WORD], ending)
    at_boundary = (classes[encoded.ids] == _OPENS_WORD) | is_end
    factor = np.where(at_boundary, opening, 0.0)
    opens_text_bare = changes(encoded.text[kept]) & ~at_boundary[kept]
    denominator = np.where(opens_text_bare, continuing[kept], factor[kept])
    numerator = np.where(is_end, 0.0, np.roll(factor, -1))[kept]
    return denominator, numerator
