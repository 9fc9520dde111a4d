"""CCNet's normalisation of a line (Wenzek et al. 2020), which keeps track of where each character came from."""

import unicodedata
from functools import cache

import numpy as np

from logprobe.core.arrays import Ints, owners

# What each mark becomes, by cc_net's text_normalizer.
_MARKS_FOR = {
    '"': "„“”«»「」《》",
    "'": "´’",
    ",": "，、",
    ":": "∶：",
    "-": "–━►",
    " - ": "—",
    ". ": "．",
    "...": "…",
} | dict(zip(".?!();~<>[]%", "。？！（）；～〈〉【】％", strict=True))
_PLAIN = {mark: plain for plain, marks in _MARKS_FOR.items() for mark in marks}


def normalised(characters: str) -> tuple[str, Ints]:
    """Also, for each of its characters, the place of the one that it stands for. Line breaks stay."""
    lowered = characters.replace("İ", "I").lower()  # all others keep their length
    codes = np.frombuffer(lowered.encode("utf-32-le"), np.uint32)
    present = np.flatnonzero(np.bincount(codes))
    table = {code: _plain(chr(code)) for code in present.tolist()}
    lengths = np.zeros(present.max(initial=0) + 1, np.int64)
    lengths[present] = list(map(len, table.values()))
    return lowered.translate(table), owners(lengths[codes])


@cache
def _plain(character: str) -> str:
    if character == "\n":
        return character
    parts = [part for part in unicodedata.normalize("NFD", character) if unicodedata.category(part) not in ("Mn", "Cc")]
    return "".join("0" if part.isdecimal() else _PLAIN.get(part, part) for part in parts)
