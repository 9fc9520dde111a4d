"""The words of a transcript, with the times that a TextGrid gives to those that were spoken."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import owners
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs.cells import column_strings
from logprobe.inputs.characters import Characters
from logprobe.inputs.columns import text_column
from logprobe.inputs.words import word_spans
from logprobe.io import limits
from logprobe.io.columns import as_names, find_column, fold_name, free_name
from logprobe.io.formats.detection import TEXTGRID
from logprobe.io.options import ReadOptions
from logprobe.io.record import and_more
from logprobe.io.table import Origin, Presets, Table, make_column
from logprobe.io.tables import read_table

_MOST_LETTERS = 2000  # of a stretch that is matched letter by letter


def note_bare_words(recording: Table) -> None:
    """Warn of a TextGrid whose words are as aligners write them: in one case, and without punctuation."""
    if recording.presets is None or recording.presets.format != TEXTGRID:
        return
    spoken = " ".join(column_strings(recording, recording.presets.column))
    if spoken.isupper() or (spoken.islower() and not set(spoken) & set(".,?!")):
        warn(
            "The words of {table} are all in {case}, which changes their scores. Give the text as it is written with "
            "transcript=.",
            kind="bare words",
            option="transcript",
            table=recording.name,
            case="capitals" if spoken.isupper() else "small letters",
        )


def align_transcript(recording: Table, transcript: Any, column: Any, reading: ReadOptions) -> Table:
    """Return the transcript's table, or a row for each of its words, with `onset`, `offset` and what was `spoken`."""
    if recording.presets is None or recording.presets.format != TEXTGRID or len(recording.origins) > 1:
        wording = "transcript is for one TextGrid at a time. Leave it out, or name one such file."
        raise LogprobeError(wording, kind="conflicting options", option="transcript")
    named = [name for name in as_names(column) if fold_name(name) != fold_name(recording.presets.column)]
    table = read_table(transcript, ReadOptions(named=tuple(named), encoding=reading.encoding))
    if table.plain:
        table = _split_into_words(table)
    if named:
        name = find_column(table.frame.columns, named[0], table.name)
    else:
        unused = [name for name in table.frame.columns if name != table.file_column]
        name = (table.presets and table.presets.column) or text_column(table, unused, [])
    spoken = recording.frame.sort_values("onset", kind="stable", ignore_index=True)
    labels = spoken[recording.presets.column].tolist()
    written = list(map(_letters, column_strings(table, name)))
    if max(len(labels), len(written)) > limits.MAX_ALIGNED_WORDS:
        wording = "At most {most:,} words can be aligned. Split {table}."
        raise LogprobeError(wording, kind="over a limit", most=limits.MAX_ALIGNED_WORDS, table=recording.name)
    pairs = pd.DataFrame(
        list(_match_words(written, list(map(_letters, labels)))), columns=["row", "interval"], dtype=int
    )
    _check_match(recording, table, written, pairs)

    matched = spoken.iloc[pairs.interval].groupby(pairs.row.to_numpy())
    ours = {
        "recording": pd.Series(recording.name, range(len(written))),
        "onset": matched.onset.min(),
        "offset": matched.offset.max(),
        "spoken": matched[recording.presets.column].agg(" ".join),
    }
    names = {key: free_name(key, table.frame.columns) for key in ours}
    frame = table.frame.assign(**{names[key]: own.reindex(range(len(written))).array for key, own in ours.items()})
    gaps = None if table.presets is None else table.presets.gaps
    presets = Presets(TEXTGRID, name, (names["recording"],), gaps=gaps)
    return replace(table, frame=frame, presets=presets, paths=(*recording.paths, *table.paths))


def _split_into_words(table: Table) -> Table:
    text = "\n".join(column_strings(table, "text")).replace("\r\n", "\n")
    starts, ends = (places.tolist() for places in word_spans(Characters([text])))
    words = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    gaps: list[str | None] = [text[end:start] for end, start in zip([0, *ends], starts, strict=False)]
    frame = pd.DataFrame({"position": np.arange(1, len(words) + 1), "word": make_column(words)})
    origin = Origin(table.name, "word", range(1, len(words) + 1))
    return Table(frame, [origin], paths=table.paths, presets=Presets(TEXTGRID, "word", gaps=gaps))


def _letters(word: str) -> str:
    """Return a word without case, accents and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.casefold())))


def _match_words(written: list[str], spoken: list[str]) -> Iterator[tuple[int, int]]:
    """Yield each written word's row with each interval in which it, or a part of it, was spoken."""
    rows = [row for row, word in enumerate(written) if word]
    words = [written[row] for row in rows]
    # In a long text the commonest words are passed over at first, which keeps the search short.
    for tag, first, stop, start, end in SequenceMatcher(None, words, spoken).get_opcodes():
        if tag == "equal":
            yield from zip(rows[first:stop], range(start, end), strict=True)
        elif tag == "replace":
            own = _match_letters(words[first:stop], spoken[start:end])
            yield from ((rows[first + word], start + interval) for word, interval in own)


def _match_letters(words: list[str], spoken: list[str]) -> list[tuple[int, int]]:
    """Match words that differ: "well-known" is WELL and KNOWN, and "1984" is all that lies between its neighbours."""
    letters = "".join(words)
    sounds = "".join(spoken)
    if max(len(letters), len(sounds)) > _MOST_LETTERS:
        return []
    if len(words) == 1 and any(map(str.isdigit, letters)):
        return [(0, interval) for interval in range(len(spoken))]
    word = owners(np.array(list(map(len, words))))
    interval = owners(np.array(list(map(len, spoken))))
    shared: dict[tuple[int, int], int] = {}
    for block in SequenceMatcher(None, letters, sounds, autojunk=False).get_matching_blocks():
        for step in range(block.size):
            pair = (int(word[block.a + step]), int(interval[block.b + step]))
            shared[pair] = shared.get(pair, 0) + 1
    return [(i, j) for (i, j), count in shared.items() if 2 * count > min(len(words[i]), len(spoken[j]))]


def _check_match(recording: Table, table: Table, written: list[str], pairs: pd.DataFrame) -> None:
    found = set(pairs.row)
    missing = [row for row, word in enumerate(written) if word and row not in found]
    if len(found) <= len(missing):
        raise LogprobeError(
            "Only {count:,} of the {total:,} words of {table} are in {recording}. "
            "Give the transcript of that recording alone.",
            kind="wrong transcript",
            count=len(found),
            option="transcript",
            total=len(found) + len(missing),
            table=table.name,
            recording=recording.name,
        )
    if missing:
        warn(
            "{place}{more}: {recording} has no such word, so onset and offset are null.",
            kind="unspoken words",
            place=table.place(missing[0]),
            count=len(missing),
            more=and_more(len(missing)),
            recording=recording.name,
        )
