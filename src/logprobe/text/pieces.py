"""Where tokens lie in a text, from their bytes alone."""

from collections.abc import Sequence

import numpy as np

from logprobe.ragged import Ints, bounds_of

_REPLACEMENT = "\ufffd".encode()


def spans_of_bytes(pieces: Sequence[bytes]) -> Ints:
    """[pieces, 2]: each one's start and end in what they spell. A piece of a character gets all of that character.

    Bytes that make no character count as `decode(errors="replace")` counts them.
    """
    octets = b"".join(pieces)
    opens = _opens_character(octets)
    edges = bounds_of(list(map(len, pieces)))
    before = bounds_of(opens)  # how many characters begin before each byte
    start = before[edges[:-1]] - ~np.append(opens, True)[edges[:-1]]
    return np.column_stack([start, before[edges[1:]]])


def _opens_character(octets: bytes) -> np.ndarray:
    opens = np.frombuffer(octets, np.uint8) & 0xC0 != 0x80
    if _REPLACEMENT not in octets.decode(errors="replace").encode():
        return opens
    at = 0
    while at < len(octets):
        try:
            octets[at : at + 4].decode()
            at += 4
        except UnicodeDecodeError as error:
            if error.start == 0:
                opens[at] = True
            at += error.start or error.end
    return opens
