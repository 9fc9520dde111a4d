"""Where tokens lie in a text, from their bytes alone."""

import re
from collections.abc import Sequence

import numpy as np

from logprobe.core.arrays import Ints, bounds_of

_REPLACEMENT = "\ufffd".encode()
_LONGEST_CHARACTER = 4  # bytes
_DROPPED = rb"[\x00-\x20\x7f\xf1-\xf4]*?"  # what a vocabulary may lack, or a marker swallow


def spans_of_bytes(pieces: Sequence[bytes]) -> Ints:
    """[pieces, 2]: each one's start and end in what they spell. A piece of a character gets all of that character.

    Bytes that make no character count as `decode(errors="replace")` counts them.
    """
    edges = bounds_of(list(map(len, pieces)))
    return _in_characters(b"".join(pieces), edges[:-1], edges[1:])


def surplus_bytes(texts: Sequence[str], n_bytes: Sequence[int]) -> Ints:
    """Return the `surplus` of `Characters` for texts that were decoded from so many bytes, some of them stray.

    A U+FFFD stands for one to three bytes. Most stand for one, so the surplus is taken from the first ones.
    """
    places = [np.empty(0, np.int64)]
    base = 0
    for text, size in zip(texts, n_bytes, strict=True):
        if "\ufffd" in text:
            stand_ins = np.array([found.start() for found in re.finditer("\ufffd", text)], np.int64)
            places.append(base + np.repeat(stand_ins, 2)[: max(0, len(text.encode()) - size)])
        base += len(text) + 1
    return np.concatenate(places)


def spans_in(text: str, pieces: Sequence[bytes]) -> Ints:
    """The same in the text that they were cut from. A tokenizer may add a space, drop bytes or put a stand-in."""
    octets = text.encode()
    spelled = b"".join(pieces)
    if spelled in (octets, b" " + octets):
        edges = (bounds_of(list(map(len, pieces))) - len(spelled) + len(octets)).clip(min=0)
        return _in_characters(octets, edges[:-1], edges[1:])
    spans = []
    at = 0
    for piece in pieces:
        start, at = _next_span(octets, at, piece)
        spans.append((start, at))
    first, stop = np.array(spans, np.int64).reshape(-1, 2).T
    return _in_characters(octets, first, stop)


def _next_span(octets: bytes, at: int, piece: bytes) -> tuple[int, int]:
    for typed in (piece, piece.replace(b" ", "▁".encode()), piece.removeprefix(b" ")):
        if octets.startswith(typed, at):
            return at, at + len(typed)
    spread = _DROPPED.join(re.escape(bytes([each])) for each in piece)
    if found := re.compile(_DROPPED + b"(" + spread + b")").match(octets, at):
        return found.span(1)
    if (start := octets.find(piece, at, at + len(piece) + _LONGEST_CHARACTER)) >= 0:
        return start, start + len(piece)
    character = octets[at : at + _LONGEST_CHARACTER].decode(errors="ignore")[:1]  # the piece stands for that
    return at, at + len(character.encode())


def _in_characters(octets: bytes, first: Ints, stop: Ints) -> Ints:
    opens = _opens_character(octets)
    before = bounds_of(opens)  # how many characters begin before each byte
    return np.column_stack([before[first] - ~np.append(opens, True)[first], before[stop]])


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
