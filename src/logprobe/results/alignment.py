"""Which word, or which of the user's rows, each token belongs to."""

from dataclasses import dataclass

import numpy as np

from logprobe.core.arrays import Bools, Ints
from logprobe.inputs.characters import Characters


@dataclass(frozen=True)
class Alignment:
    """Spans that divide the texts, such as words, and the tokens in them. All places are in `Characters.string`."""

    start: Ints
    end: Ints
    span: Ints  # of each token, or -1 in a text that has none, such as an empty reply
    straddles: Bools  # the token reaches into a second span


def align(characters: Characters, start: Ints, end: Ints, text: Ints, token_start: Ints, token_end: Ints) -> Alignment:
    """A token belongs to the span that holds its first non-space character; a blank one to the next, or the last.

    One of no width between spans, such as the end of a turn, closes the span before it. The spans ascend,
    and hold every character that is not whitespace.
    """
    last_of_text = np.searchsorted(start, characters.base + characters.lengths) - 1
    span = np.minimum(np.searchsorted(end, token_start, "right"), last_of_text[text])
    closing = np.flatnonzero(token_start == token_end)
    begun = np.searchsorted(start, token_start[closing], "right") - 1
    first_of_text = np.searchsorted(start, characters.base)
    span[closing] = np.maximum(begun, first_of_text[text[closing]])
    span[(last_of_text < first_of_text)[text]] = -1
    next_start = np.append(start, len(characters.codes))[span + 1]
    return Alignment(start, end, span, straddles=(next_start < token_end) & (span >= 0))
