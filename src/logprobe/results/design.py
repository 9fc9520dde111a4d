"""What a run's table shows of its design, for a page that is given none."""

import re
from typing import Any

import pandas as pd

from logprobe.inputs.names import CONDITION, GROUP, ITEM, PART_OF_TEXT, REGION, called, is_called
from logprobe.results.aligning import MOST_WORDS
from logprobe.results.base import Result
from logprobe.results.groups import users_columns
from logprobe.results.settings import InputSettings, Settings

_MOST_LEVELS = 12
_SURE_CONDITION = re.compile("cond.*")  # a `type` or a `version` may be any data set's
_EXPERIMENT = re.compile("exp(?:t|eriment)?(?: ?(?:id|name))?|file|suite|study")
_NO_FACTOR = re.compile(f"{GROUP.pattern}|{PART_OF_TEXT.pattern}|(?:subj|participant|reader|list).*|file")


def is_study(scores: Result) -> bool:
    """Tell whether the texts are stimuli that have regions or conditions, and are scored whole."""
    run = Settings.of(scores.settings)
    if run.input is None or run.chat or run.method == "random" or (run.mask_probability or 1) < 1:
        return False
    if not len(scores.tables["words"]):
        return False
    if "predictions" in scores.tables or run.input.position or run.input.region_marker:
        return True
    is_short = bool(scores.tables["texts"].n_words.max() <= MOST_WORDS)
    has_conditions = len(run.input.column) > 1 or bool(plain_conditions(scores))
    if "regions" not in scores.tables:
        return has_conditions and is_short
    # The rows of a treebank or a story are words of running text, whose means by position say nothing.
    return has_conditions or (is_short and bool(called(ITEM, run.input.group) or plain_label(scores)))


def plain_conditions(scores: Result) -> list[Any]:
    """Return the columns that are plainly factors: by their name, or because they tell an item's versions apart."""
    roles = Settings.of(scores.settings).input or InputSettings()
    table = scores.tables["regions"] if "regions" in scores.tables else users_columns(scores)
    if "predictions" in scores.tables:  # each file is a suite, with conditions and items of its own
        return [*table.columns.intersection(["file"]), "condition_name"]
    names = called(CONDITION if called(ITEM, table.columns) else _SURE_CONDITION, table.columns)
    if called(ITEM, roles.group):
        names = [name for name in roles.group if not is_called(ITEM, name) and not is_called(_NO_FACTOR, name)] or names
    names = [name for name in names if name not in (*roles.column, *roles.context_column)]
    return [name for name in names if 1 < table[name].astype(str).nunique() <= _MOST_LEVELS]


def parts_experiments(columns: list[Any]) -> bool:
    """Tell whether a column stands for separate experiments, whose items share nothing but their numbers."""
    return bool(called(_EXPERIMENT, columns))


def plain_label(scores: Result) -> Any:
    """Return the column that names the regions in words, if there is one."""
    table = scores.tables.get("regions", pd.DataFrame())
    roles = Settings.of(scores.settings).input or InputSettings()
    names = [name for name in called(REGION, table.columns) if name not in roles.column]
    return next((name for name in names if pd.to_numeric(table[name], "coerce").isna().any()), None)
