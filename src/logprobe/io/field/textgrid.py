"""Praat's TextGrid, long or short: a row for each interval that holds a word."""

import re
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.io.columns import fold_name, listed
from logprobe.io.field.recognising import TEXTGRID
from logprobe.io.field.rows import Rows
from logprobe.io.table import Presets, Table

_WORD_TIER = re.compile(r"(?i)(?<![a-z])(words?|ort|mots?|wort|wörter|palabras?)(?![a-z])")
_NO_WORD = re.compile(r"(?i)|sp|sil|spn|#|_+|<[^>]*>|\{[^}]*\}|\[[^\]]*\]")  # what aligners write for pauses and noise
_SIZES = re.compile(r'(?:intervals|points): *size *= *(\d+)|^"(?:Interval|Text)Tier"\s*\n(?:.*\n){3}\s*(\d+)', re.M)

Tier = dict[str, Any]


def read(text: str, name: str, named: tuple[Any, ...]) -> Table:
    """A tier that is `named` as a column holds the words, and gives the column its name."""
    tiers = [tier for tier in _tiers_in(text, name) if tier["class"] == "IntervalTier"]
    chosen = [tier for tier in tiers if fold_name(tier["name"]) in map(fold_name, named)][:1]
    column = chosen[0]["name"] if chosen else "word"
    rows = Rows(name, "interval")
    for tier in chosen or _word_tiers(tiers, name):
        for number, (onset, offset, label) in enumerate(tier["entries"], 1):
            if not _NO_WORD.fullmatch(label):
                rows.add(number, {"tier": tier["name"], column: label, "onset": onset, "offset": offset})
    return rows.table(Presets(TEXTGRID, column, ("tier",)))


def _tiers_in(text: str, name: str) -> list[Tier]:
    praat = optional_module("praatio.utilities.textgrid_io", "studies", "Reading a TextGrid")
    fix = "Open it in Praat, and save it as a text file."
    # praatio counts the header's lines, and drops the sign and refuses the exponent of a time in the long form.
    text = re.sub(r'(?s)\A.*?"TextGrid"\s*', 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n', text, count=1)
    text = re.sub(r"(?m)(?<=xm(?:in|ax) = )\d[\d.]*e[-+]?\d+", lambda time: f"{float(time[0]):.20f}", text)
    if re.search(r"xm(in|ax) = -0*\.?0*[1-9]", text):
        raise LogprobeError(f"{name} has times before 0. Save it from Praat as a short text file.")
    try:
        tiers = praat.parseTextgridStr(text + "\n", includeEmptyIntervals=True)["tiers"]
        for tier in (tier for tier in tiers if tier["class"] == "IntervalTier"):
            tier["entries"] = [(float(onset), float(offset), label) for onset, offset, label in tier["entries"]]
    except Exception as error:  # it has no error of its own for most faults
        raise LogprobeError(f"{name} can't be read as a TextGrid ({first_line(error)}). {fix}") from None
    if [int(long or short) for long, short in _SIZES.findall(text)] != [len(tier["entries"]) for tier in tiers]:
        raise LogprobeError(f"A tier of {name} has fewer or more intervals than it says. Check that the file is whole.")
    return tiers


def _word_tiers(tiers: list[Tier], name: str) -> list[Tier]:
    """With several speakers there is one for each."""
    found = [tier for tier in tiers if _WORD_TIER.search(tier["name"])]
    names = [tier["name"] for tier in found or tiers]
    if len(set(names)) < len(names):
        raise LogprobeError(f"Tiers of {name} share a name: {listed(names)}. Rename them in Praat.")
    if not found and len(tiers) > 1:
        raise LogprobeError(f"The words of {name} could be in any of the tiers {listed(names)}. Name one with column=.")
    return found or tiers
