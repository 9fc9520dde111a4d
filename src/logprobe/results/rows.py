"""The user's own table, with scores attached by row and never by guessing at positions."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, owners
from logprobe.core.errors import LogprobeError
from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.characters import Characters
from logprobe.inputs.words import counted_words
from logprobe.io.columns import free_name
from logprobe.io.table import renumbered
from logprobe.results.predictions import prediction_table

_NOT_SCORES = ["text", "column", "word", "word_index", "start", "end"]


def user_tables(
    source: Arrangement, texts: pd.DataFrame, words: pd.DataFrame, parts: pd.DataFrame | None
) -> dict[str, pd.DataFrame]:
    """`rows`; `regions` if the texts have any; `predictions` for a suite. `parts` has the source's parts' scores."""
    whole = _scores_of(texts)
    if "entropy_bits" in words:
        whole["entropy_bits"] = whole.text_id.map(words[words.word_index == 0].set_index("text_id").entropy_bits)
    if source.parts is not None:
        assert parts is not None
        text = owners(np.diff(source.parts.bounds))
        regions = _regions(source, text, source.parts.row, source.parts.number, source.parts.strings, parts)
        if not source.roles.grouped:
            return {"rows": _wide(source, whole, source.row, source.column), "regions": regions}
        keys: dict[str, Any] = {"text_id": text}
        if source.original is not None or len(source.roles.orders) > 1:
            keys["region"] = source.parts.number
        pieces = pd.concat([pd.DataFrame(keys), parts], axis=1)
        tables = {"rows": _wide(source, pieces, source.parts.row, source.column[text]), "regions": regions}
        if (predictions := prediction_table(source, parts)) is not None:
            tables["predictions"] = predictions
        return tables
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
        own = own[np.argsort(row[own])]
        if source.original is not None:
            own = own[np.searchsorted(row[own], source.original)]
        block = scores.iloc[own]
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
    return attached(_alike_in_copies(source).iloc[row], ours).reset_index(drop=True)


def _alike_in_copies(source: Arrangement) -> pd.DataFrame:
    """The user's columns. In long data, not those that are about one reader of a word, such as a time."""
    frame = renumbered(source.table.frame)
    if source.original is None:
        return frame
    roles = source.roles
    kept = [*roles.column, *roles.group, *roles.orders]
    for name, column in frame.items():
        codes, _ = pd.factorize(column.astype(str) if column.dtype == object else column)
        if (codes == codes[source.original]).all():
            kept.append(name)
    return frame[[name for name in frame if name in kept]]


def check_positions(source: Arrangement, characters: Characters) -> None:
    if (position := source.positions) is None:
        return
    spans = zip(characters.base.tolist(), characters.lengths.tolist(), strict=True)
    texts = [characters.string[start : start + length] for start, length in spans]
    n_words = np.bincount(counted_words(texts)[0], minlength=len(position))
    is_wrong = (n_words > 0) & ((position < 1) | (position > n_words) | (position % 1 > 0))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise LogprobeError(
            f"{source.table.place(source.row[i])}: the position is {position[i]:g}, but the text has words "
            f"1 to {n_words[i]}. Positions count from 1."
        )
