"""The user's own table with scores attached, by row and never by guessing at positions, and a suite's predictions."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints, owners
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.characters import Characters
from logprobe.inputs.words import counted_words
from logprobe.io.columns import free_name
from logprobe.io.formats.formulas import Region, Suite
from logprobe.io.table import renumber_rows

_NOT_SCORES = ["text", "column", "word", "word_index", "start", "end"]


def user_tables(
    source: Arrangement, texts: pd.DataFrame, words: pd.DataFrame, parts: pd.DataFrame | None
) -> dict[str, pd.DataFrame]:
    """Return `rows`, with `regions` if the texts have any and `predictions` for a suite.

    `parts` has the scores of the pieces that the texts were joined from.
    """
    whole = _score_columns(texts)
    if "entropy_bits" in words:
        whole["entropy_bits"] = whole.text_id.map(words[words.word_index == 0].set_index("text_id").entropy_bits)
    if source.parts is not None:
        assert parts is not None
        text = owners(np.diff(source.parts.bounds))
        regions = _regions_table(source, text, source.parts.row, source.parts.number, source.parts.strings, parts)
        if not source.roles.grouped:
            return {"rows": _rows_table(source, whole, source.row, source.column), "regions": regions}
        keys: dict[str, Any] = {"text_id": text}
        if source.original is not None or len(source.roles.orders) > 1:
            keys["region"] = source.parts.number
        pieces = pd.concat([pd.DataFrame(keys), parts], axis=1)
        tables = {"rows": _rows_table(source, pieces, source.parts.row, source.column[text]), "regions": regions}
        if (predictions := _prediction_table(source, parts)) is not None:
            tables["predictions"] = predictions
        return tables
    if source.positions is None:
        return {"rows": _rows_table(source, whole, source.row, source.column)}

    offset = (words.word_index + 1).to_numpy() - source.positions[words.text_id]
    has_position = ~np.isnan(offset)
    words = words[has_position].reset_index(drop=True)
    offset = offset[has_position].astype(np.int64)
    text = words.text_id.to_numpy()
    scores = _score_columns(words).drop(columns="text_id")
    critical = pd.concat([words.word, scores.drop(columns=["n_tokens", "straddles"])], axis=1)[offset == 0]
    whole = whole.join(critical.set_axis(text[offset == 0]).add_prefix("critical_"))
    return {
        "rows": _rows_table(source, whole, source.row, source.column),
        "regions": _regions_table(source, text, source.row[text], offset, words.word, scores),
    }


def attach_columns(frame: pd.DataFrame, ours: dict[str, Any]) -> pd.DataFrame:
    """Return the frame with our columns after its own. One of ours whose name is taken gets the prefix lp_."""
    names: list[str] = []
    for name in ours:
        names.append(free_name(name, {*frame.columns, *names}))
    columns = {name: pd.Series(values).array for name, values in zip(names, ours.values(), strict=True)}
    return pd.concat([frame.reset_index(drop=True), pd.DataFrame(columns)], axis=1).set_axis(frame.index)


def beside_rows(source: Arrangement, ours: pd.DataFrame) -> pd.DataFrame:
    """Return each of our rows after the user's columns for its `text_id`."""
    rows = renumber_rows(source.table.frame).iloc[source.row[ours.text_id]]
    return attach_columns(rows, dict(ours.items())).reset_index(drop=True)


def our_column(frame: pd.DataFrame, name: str) -> str:
    """Return the name that `attach_columns` gave to our column `name`."""
    return next(c for c in reversed(frame.columns) if str(c).removesuffix(name).replace("lp_", "") == "")


def text_id_columns(rows: pd.DataFrame, text_columns: list[Any]) -> list[str]:
    """Return the names of the columns of `rows` that hold a text_id: one for each of the user's text columns."""
    return [our_column(rows, "text_id" if len(text_columns) == 1 else f"{name}_text_id") for name in text_columns]


def check_positions(source: Arrangement, characters: Characters) -> None:
    """Refuse a critical word's position that is no word of its text."""
    if (position := source.positions) is None:
        return
    spans = zip(characters.base.tolist(), characters.lengths.tolist(), strict=True)
    texts = [characters.string[start : start + length] for start, length in spans]
    n_words = np.bincount(counted_words(texts)[0], minlength=len(position))
    is_wrong = (n_words > 0) & ((position < 1) | (position > n_words) | (position % 1 > 0))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise LogprobeError(
            "{place}: the position is {position:g}, but the text has words 1 to {n_words}. Positions count from 1.",
            kind="bad position",
            place=source.table.place(source.row[i]),
            option="position",
            position=position[i],
            n_words=n_words[i],
        )


def _score_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=_NOT_SCORES, errors="ignore")


def _rows_table(source: Arrangement, scores: pd.DataFrame, row: Ints, column: Ints) -> pd.DataFrame:
    """Attach a line of `scores` for each text column to each row. With several, their names are the prefixes."""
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
    return attach_columns(source.table.frame, ours)


def _regions_table(
    source: Arrangement, text: Ints, row: Ints, number: Any, strings: Any, scores: pd.DataFrame
) -> pd.DataFrame:
    names = np.array(list(map(str, source.roles.column)))
    ours = {"column": names[source.column[text]]} if len(names) > 1 else {}
    ours |= {"text_id": text, "region": number, "region_text": strings} | dict(scores.items())
    return attach_columns(_columns_alike_in_copies(source).iloc[row], ours).reset_index(drop=True)


def _columns_alike_in_copies(source: Arrangement) -> pd.DataFrame:
    """Return the user's columns, less those of long data that are about one reader of a word, such as a time."""
    frame = renumber_rows(source.table.frame)
    if source.original is None:
        return frame
    roles = source.roles
    kept = [*roles.column, *roles.group, *roles.orders]
    for name, column in frame.items():
        codes, _ = pd.factorize(column.astype(str) if column.dtype == object else column)
        if (codes == codes[source.original]).all():
            kept.append(name)
    return frame[[name for name in frame if name in kept]]


def _prediction_table(source: Arrangement, parts: pd.DataFrame) -> pd.DataFrame | None:
    """Return whether the predictions of a SyntaxGym suite hold for each item, or None for any other texts."""
    presets = source.table.presets
    if presets is None or not presets.suites or source.parts is None or source.roles.column != [presets.column]:
        return None
    if not all(suite.formulas for suite in presets.suites):
        return None
    keys = ["item_number", "condition_name", "region_number"]
    regions = source.table.frame[keys].iloc[source.parts.row].reset_index(drop=True)
    bits = parts.get("surprisal_corrected_bits", parts.surprisal_bits)
    is_empty = np.array([not string for string in source.parts.strings], bool)
    regions = regions.assign(bits=bits.mask(is_empty, 0.0), n_tokens=parts.n_tokens)
    file = np.searchsorted([origin.first for origin in source.table.origins], source.parts.row, "right") - 1
    tables = [_judge_suite(suite, regions[file == number]) for number, suite in enumerate(presets.suites)]
    table = pd.concat(tables, ignore_index=True)
    if n_unknown := int(table.holds.isna().sum()):
        warn(
            "For {count:,} of the {n_items:,} items a prediction needs a region that has no score, such as the "
            "first with bos=False, so 'holds' is null there.",
            kind="unscored prediction",
            count=n_unknown,
            option="bos",
            n_items=len(table),
        )
    return table


def _judge_suite(suite: Suite, regions: pd.DataFrame) -> pd.DataFrame:
    items = pd.Index(regions.item_number.unique())
    surprisal = partial(_surprisal, regions, items, suite.metric)
    verdicts = {}
    holds = pd.array(np.ones(len(items), bool), "boolean")
    for number, formula in enumerate(suite.formulas, 1):
        values = {region: surprisal(region) for region in formula.regions}
        verdict = pd.array(np.broadcast_to(formula.holds(values.__getitem__), len(items)), "boolean", copy=True)
        for own in values.values():
            verdict[np.isnan(own)] = pd.NA
        verdicts[f"prediction_{number}"] = verdict
        holds &= verdict
    return pd.DataFrame({"suite": suite.name, "item_number": items, "holds": holds, **verdicts})


def _surprisal(regions: pd.DataFrame, items: pd.Index, metric: str, region: Region) -> Floats:
    """Return a region's surprisal in bits for each item. An empty region has none."""
    chosen = regions[regions.condition_name == region.condition]
    if region.number is not None:
        chosen = chosen[chosen.region_number == region.number]
    totals = chosen.groupby("item_number")[["bits", "n_tokens"]].sum(skipna=False).reindex(items)
    if metric == "mean":
        return (totals.bits / totals.n_tokens.clip(lower=1)).to_numpy(float)
    return totals.bits.to_numpy(float)
