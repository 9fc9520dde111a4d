"""The user's own table, with scores attached by row and never by guessing at positions."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.files.columns import free_name
from logprobe.files.table import renumbered
from logprobe.ragged import Ints, owners
from logprobe.text.arrangement import Arrangement
from logprobe.text.characters import Characters
from logprobe.text.words import word_spans

_NOT_SCORES = ["text", "column", "word", "word_index", "start", "end"]


def user_tables(
    source: Arrangement, texts: pd.DataFrame, words: pd.DataFrame, parts: pd.DataFrame | None
) -> dict[str, pd.DataFrame]:
    """`rows`, and `regions` if the texts have any. `parts` has the scores of the source's parts, in their order."""
    whole = _scores_of(texts)
    if source.parts is not None:
        assert parts is not None
        text = owners(np.diff(source.parts.bounds))
        regions = _regions(source, text, source.parts.row, source.parts.number, source.parts.strings, parts)
        if source.roles.grouped:
            pieces = pd.concat([pd.DataFrame({"text_id": text}), parts], axis=1)
            return {"rows": _wide(source, pieces, source.parts.row, source.column[text]), "regions": regions}
        return {"rows": _wide(source, whole, source.row, source.column), "regions": regions}
    if source.positions is None:
        return {"rows": _wide(source, whole, source.row, source.column)}

    offset = (words.word_index + 1).to_numpy() - source.positions[words.text_id]
    has_position = ~np.isnan(offset)
    words = words[has_position].reset_index(drop=True)
    offset = offset[has_position].astype(np.int64)
    text = words.text_id.to_numpy()
    scores = _scores_of(words).drop(columns="text_id")
    critical = pd.concat([words.word, scores.drop(columns=["n_tokens", "straddles"])], axis=1)[offset == 0]
    whole = whole.join(critical.set_axis(text[offset == 0]).add_prefix("critical_"))
    return {
        "rows": _wide(source, whole, source.row, source.column),
        "regions": _regions(source, text, source.row[text], offset, words.word, scores),
    }


def attached(frame: pd.DataFrame, ours: dict[str, Any]) -> pd.DataFrame:
    """The frame with our columns after its own. One of ours whose name is taken gets the prefix lp_."""
    names: list[str] = []
    for name in ours:
        names.append(free_name(name, {*frame.columns, *names}))
    columns = {name: pd.Series(values).array for name, values in zip(names, ours.values(), strict=True)}
    return pd.concat([frame.reset_index(drop=True), pd.DataFrame(columns)], axis=1).set_axis(frame.index)


def beside_rows(source: Arrangement, ours: pd.DataFrame) -> pd.DataFrame:
    """Each of our rows after the user's columns for its `text_id`."""
    rows = renumbered(source.table.frame).iloc[source.row[ours.text_id]]
    return attached(rows, dict(ours.items())).reset_index(drop=True)


def our_column(frame: pd.DataFrame, name: str) -> str:
    """The name that `attached` gave to our column `name`."""
    return next(c for c in reversed(frame.columns) if str(c).removesuffix(name).replace("lp_", "") == "")


def _scores_of(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=_NOT_SCORES, errors="ignore")


def _wide(source: Arrangement, scores: pd.DataFrame, row: Ints, column: Ints) -> pd.DataFrame:
    """Each row has one line of `scores` for each text column, whose name is their prefix if there are several."""
    names = source.roles.column
    ours: dict[str, Any] = {}
    for i, name in enumerate(names):
        own = np.flatnonzero(column == i)
        block = scores.iloc[own[np.argsort(row[own])]]
        if len(names) > 1:
            block = block.add_prefix(f"{name}_")
        ours |= dict(block.items())
    return attached(source.table.frame, ours)


def _regions(
    source: Arrangement, text: Ints, row: Ints, number: Any, strings: Any, scores: pd.DataFrame
) -> pd.DataFrame:
    names = np.array(list(map(str, source.roles.column)))
    ours = {"column": names[source.column[text]]} if len(names) > 1 else {}
    ours |= {"text_id": text, "region": number, "region_text": strings} | dict(scores.items())
    return attached(renumbered(source.table.frame).iloc[row], ours).reset_index(drop=True)


def check_positions(source: Arrangement, characters: Characters) -> None:
    if (position := source.positions) is None:
        return
    n_words = np.bincount(characters.text_at(word_spans(characters)[0]), minlength=len(position))
    is_wrong = (n_words > 0) & ((position < 1) | (position > n_words) | (position % 1 > 0))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise LogprobeError(
            f"{source.table.place(source.row[i])}: the position is {position[i]:g}, but the text has words "
            f"1 to {n_words[i]}. Positions count from 1."
        )
