"""Transcripts in CHAT, the format of CHILDES and TalkBank: a row for each word that was said."""

import re

from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.io.field.recognising import CHAT
from logprobe.io.field.rows import Rows
from logprobe.io.table import Presets, Table

_UNHEARD = re.compile(r"(?<!\S)(xxx|yyy|www)(?!\S)")
_INSIDE_WORD = re.compile(r"(?<=\w)[:^]+|[↑↓ˈˌ≠⌈⌉⌊⌋]")  # lengthening, pauses, pitch, stress and overlap
_COMMAS = ("‡", "„")  # after a vocative, and before a tag


def read(text: str, name: str) -> Table:
    library = optional_module("pylangacq", "studies", "Reading a CHAT transcript")
    rows = Rows(name)
    lines = _main_tiers(text, rows)
    # Morphology is left out, because an utterance whose words it doesn't match would come back empty.
    try:
        parsed = library.CHAT.from_strs(["\n".join(lines.values()) + "\n"], strict=False, parallel=False).utterances()
    except ValueError as error:
        raise LogprobeError(f"{name} can't be read as CHAT ({first_line(error)}). Check it with CLAN.") from None
    for number, (line, utterance) in enumerate(zip(lines, parsed, strict=True), 1):
        words = [word for token in utterance.tokens if (word := _cleaned(token.word))]
        onset, offset = [mark / 1000 for mark in utterance.time_marks or ()] or (None, None)
        cells = {"speaker": utterance.participant, "utterance": number}
        times = {"utterance_onset": onset, "utterance_offset": offset}
        if any(character.isalnum() for word in words for character in word):
            for position, word in enumerate(words, 1):
                rows.add(line, cells | {"position": position, "word": word} | times)
    table = rows.table(Presets(CHAT, "word", ("utterance",)), optional=("utterance_onset", "utterance_offset"))
    is_partial = [bool(_UNHEARD.search(lines[line])) for line in rows.numbers]
    table.frame["has_unheard"] = is_partial
    return table


def _main_tiers(text: str, rows: Rows) -> dict[int, str]:
    """What each speaker said, by the line on which it begins."""
    tiers: dict[int, list[str]] = {}
    current: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if said := re.match(r"(\*[^\s:]+:)\s*(.*)", line):
            current = tiers[number] = [f"{said[1]}\t{said[2].strip()}"]
        elif line.startswith(("@", "%")):
            current = []
        elif line[:1].isspace() or not line:
            current.append(line.strip())
        else:
            fix = "Begin it with @, % or a speaker such as *CHI:, or with a tab if it continues the line before."
            raise rows.fault(number, "this line is no part of a CHAT transcript", fix)
    return {number: " ".join(filter(None, parts)) for number, parts in tiers.items()}


def _cleaned(word: str) -> str:
    """As it would be written: "how_about" with a space, and a terminator such as +... or +/? as punctuation."""
    if word in _COMMAS:
        return ","
    if word.startswith("+"):
        return "..." if word == "+..." else word[-1] * (word[-1] in ".?!")
    return re.sub(r"[_+]", " ", _INSIDE_WORD.sub("", word)).strip()
