"""One table of several runs, for a model formula or a plot by model."""

import pandas as pd

from logprobe.io.columns import free_name
from logprobe.io.table import renumbered
from logprobe.results.conditions import run_names
from logprobe.results.scores import Scores, table_by


def stacked_runs(runs: list[Scores], by: str) -> pd.DataFrame:
    return stacked(run_names([run.settings for run in runs]), [table_by(run, by) for run in runs])


def stacked(names: list[str], tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Each run's table under the one before, after a column `model`, or `lp_model` if the user has one so called."""
    tables = list(map(renumbered, tables))
    name = free_name("model", {column for table in tables for column in table.columns})
    long = pd.concat(dict(zip(names, tables, strict=True)), names=[name])
    return long.reset_index(0).reset_index(drop=True)
