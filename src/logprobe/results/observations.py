"""A run as an experiment: a score for each item, condition and region."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs.checks import check_levels
from logprobe.inputs.names import ITEM, called
from logprobe.inputs.roles import ContextTemplate
from logprobe.io.columns import Names, as_names, find_column, listed
from logprobe.results.groups import users_columns
from logprobe.results.rows import our_column
from logprobe.results.tables import bits

if TYPE_CHECKING:
    from logprobe.results.scores import Scores

NO_TABLE = "These scores have no table, and so no regions or conditions. Score what logprobe.read returns."


class Quantity(NamedTuple):
    column: str
    name: str


@dataclass(frozen=True)
class Design:
    """The arguments of `Scores.effects`."""

    condition: Names = None
    item: Names = None
    reference: Names = None
    levels: Names = None
    label: str | None = None


@dataclass(frozen=True)
class Observations:
    """Scores, laid out by the design.

    Attributes:
        data: A row for each item, condition, level and region, with its `reference` level, `label`, `bits`, and
            `wording`, which is the same for copies. `level` is the value of the last factor, and `condition` that of
            the others. Whole texts are region 0.
        n_factors: The condition columns, and one more if there are several text columns.
        first_condition: The reference among the conditions.
    """

    data: pd.DataFrame
    n_factors: int
    first_condition: str


def surprisal_of(settings: dict[str, Any]) -> Quantity:
    """What is averaged and fitted: the corrected surprisal, if the run has it."""
    if settings["word_boundary"]:
        return Quantity("surprisal_corrected_bits", "corrected surprisal")
    return Quantity("surprisal_bits", "surprisal")


def bits_of_texts(scores: "Scores") -> Floats:
    words = scores.words
    correction = (words[surprisal_of(scores.settings).column] - words.surprisal_bits).groupby(words.text_id).sum()
    return bits(scores.texts.logprob.to_numpy()) + correction.reindex(scores.texts.index, fill_value=0).to_numpy()


def wordings(scores: "Scores") -> Ints:
    """A number for each text, which it shares with its copies: those with the same words after the same context."""
    roles = scores.settings["input"]
    if scores.settings["context"] == "one for each text" or scores.settings["chat"]:  # which a run doesn't keep
        return np.arange(len(scores.texts))
    names = list(roles["context_column"])
    if roles.get("context_template") is not None:
        names += ContextTemplate.parse(roles["context_template"]).names
    table = scores.regions
    if table is None:
        table = users_columns(scores)
        text = table.index.to_numpy()
    else:
        text = table[our_column(table, "text_id")].to_numpy()
    keys = [scores.texts.text]
    for name in names:
        cells = _labels(table[find_column(table.columns, name, "The table")])
        keys.append(cells.mask(cells == "").groupby(text).first().reindex(scores.texts.index))
    return scores.texts.groupby(keys, sort=False, dropna=False).ngroup().to_numpy()


def observations(scores: "Scores", design: Design) -> Observations:
    if "input" not in scores.settings:
        raise LogprobeError(NO_TABLE)
    roles = scores.settings["input"]
    table, data = _scored(scores)
    named = [find_column(table.columns, name, "The table") for name in as_names(design.condition)]
    factors = [_labels(table[name]) for name in named]
    for name, levels in () if roles.get("as_typed") else zip(named, factors, strict=True):
        check_levels(name, levels)
    if len(roles["column"]) > 1:
        factors.append(pd.Series(list(map(str, roles["column"])))[data.text_id % len(roles["column"])])
    data["condition"] = _joined(factors[:-1], len(data))
    data["level"] = _joined(factors[-1:], len(data))
    data["item"] = _items(table, data.text_id, roles, named, design.item)
    data["label"] = data.region.astype(str)
    if design.label is not None:
        data["label"] = _labels(table[find_column(table.columns, design.label, "The table")])
    keys = pd.DataFrame({"text": wordings(scores)[data.text_id], "piece": data.pop("piece")})
    data["wording"] = pd.util.hash_pandas_object(keys, index=False).to_numpy().view(np.int64)

    data = _of_levels(data, design.levels)
    data, first_condition = _with_references(data, design.reference)
    data = data.dropna(subset=["bits", "region"])
    if design.item is not None:
        data = _averaged(data)
    return Observations(data, len(factors), first_condition)


def region_labels(data: pd.DataFrame) -> pd.Series:
    return data.groupby("region").label.agg(lambda labels: " / ".join(labels[labels != ""].unique()[:2]))


def _scored(scores: "Scores") -> tuple[pd.DataFrame, pd.DataFrame]:
    """The user's columns, and ours, for each region or else for each text."""
    table = scores.regions
    if table is None:
        ours = {"text_id": scores.texts.text_id, "region": 0, "piece": "", "bits": bits_of_texts(scores)}
        return users_columns(scores), pd.DataFrame(ours)
    names = {"piece": "region_text", "bits": surprisal_of(scores.settings).column}
    names |= {"text_id": "text_id", "region": "region"}
    return table, pd.DataFrame({name: table[our_column(table, own)] for name, own in names.items()})


def _labels(column: pd.Series) -> pd.Series:
    return column.astype(str).str.strip().fillna("")


def _joined(columns: list[pd.Series], n: int) -> Any:
    if not columns:
        return pd.array([""] * n, "str")
    first, *others = [column.reset_index(drop=True) for column in columns]
    return first.str.cat(others, sep=", ").array if others else first.array


def _items(table: pd.DataFrame, text_id: pd.Series, roles: dict[str, Any], factors: list[Any], item: Names) -> Any:
    if item is not None:
        names = [find_column(table.columns, name, "The table") for name in as_names(item)]
    elif len(roles["column"]) > 1:
        return text_id // len(roles["column"])
    elif roles["group"]:
        names = [name for name in roles["group"] if name not in factors]
    else:
        names = called(ITEM, table.columns)
        if len(names) != 1:
            return text_id
    cells = [_labels(table[name]) for name in names]
    for name, own in zip(names, cells, strict=True):
        if item is not None and (own == "").any():
            raise LogprobeError(f"{name!r} names the items, and is empty in some rows. Fill it in for every row.")
        if not roles.get("as_typed"):
            check_levels(name, own)
    return _joined(cells, len(table))


def _of_levels(data: pd.DataFrame, levels: Names) -> pd.DataFrame:
    if levels is None:
        return data
    chosen = list(dict.fromkeys(str(level).strip() for level in as_names(levels)))
    known = data["level"].unique()
    for level in (each for each in chosen if each not in known):
        raise LogprobeError(f"There is no level {level!r}. Choose among {listed(known)}.")
    return pd.concat([data[:0], *(data[data["level"] == level] for level in chosen)])


def _with_references(data: pd.DataFrame, reference: Names) -> tuple[pd.DataFrame, str]:
    """By default the first of each. Of two that are given, the first is a condition and the second a level."""
    levels = data["level"].unique()
    conditions = data.condition.unique()
    data = data.assign(reference=data.groupby("condition")["level"].transform("first"))
    first_condition = next(iter(conditions), "")
    given = [str(name).strip() for name in as_names(reference)]
    if given and given[-1] in levels:
        data["reference"] = given.pop()
    elif len(given) == 2 and given[0] in levels:
        data["reference"] = given.pop(0)
    if given and given[0] in conditions and len(as_names(reference)) > 1:
        first_condition = given.pop(0)
    if given:
        raise LogprobeError(
            f"{given[-1]!r} can't be the reference. Choose among {listed(levels)}; for an interaction, you may "
            "name one of the other factor's values before it."
        )
    return data, first_condition


def _averaged(data: pd.DataFrame) -> pd.DataFrame:
    """One row for each item and cell, in which each different text counts once."""
    cell = ["condition", "level", "reference", "item", "region"]
    data = data.drop_duplicates([*cell, "wording"])
    if (is_more := data.duplicated(cell)).any():
        first = data[is_more].iloc[0]
        warn(
            f"Item {first['item']!r} has several different texts as {first['level']!r}, so their scores are averaged. "
            "To keep them apart, name the column in which they differ as a condition, or as part of the item."
        )
    found = data.groupby(cell, sort=False).agg({"label": "first", "bits": "mean", "wording": "sum"})
    return found.reset_index()
