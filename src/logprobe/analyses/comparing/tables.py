"""The tables of a comparison by text, word, token and group."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from logprobe.analyses.comparing.difference import Stretches, pooled_differences
from logprobe.analyses.comparing.verdicts import judged, verdict_of
from logprobe.core.arrays import Floats, Ints
from logprobe.results.groups import group_numbers

_KL_LEVELS = {"kl_median": 0.5, "kl_p90": 0.9, "kl_p99": 0.99, "kl_p999": 0.999, "kl_max": 1}


@dataclass(frozen=True)
class Divergence:
    """For each token of a model that shares the first one's vocabulary. NaN where it is unscored."""

    kl: Floats
    agrees: Floats  # 1 where both have the same likeliest token


def text_rows(texts: pd.DataFrame, first: Floats, other: Floats) -> pd.DataFrame:
    rows = texts[["text_id", "text"]]
    return rows.assign(bits_per_byte_first=first, bits_per_byte=other, delta_bits_per_byte=other - first)


def word_rows(first: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """The tables have their end markers apart. Words get their own numbers back, and a marker gets -1."""
    first = first[: len(other)]  # a corpus run has no words
    other = other[: len(first)]
    is_end = first.start == first.end
    return first[["text_id", "word_index", "word", "start", "end"]].assign(
        word_index=(first.word_index - is_end.groupby(first.text_id).cumsum()).mask(is_end, -1),
        straddles=first.straddles | other.straddles,
        surprisal_bits_first=first.surprisal_bits,
        surprisal_bits=other.surprisal_bits,
        delta_bits=other.surprisal_bits - first.surprisal_bits,
    )


def token_rows(first: pd.DataFrame, other: pd.DataFrame, divergence: Divergence) -> pd.DataFrame:
    return first[["text_id", "token", "token_id", "start", "end"]].assign(
        logprob_first=first.logprob,
        logprob=other.logprob,
        delta_probability=np.exp(other.logprob) - np.exp(first.logprob),
        kl=divergence.kl,
        top1_agrees=pd.array(divergence.agrees, "boolean"),
    )


def divergence_figures(tokens: pd.DataFrame) -> dict[str, float]:
    is_finite = tokens.kl.max() < np.inf
    interpolation = "linear" if is_finite else "higher"
    return {
        "kl": tokens.kl.mean(),
        **{name: tokens.kl.quantile(level, interpolation) for name, level in _KL_LEVELS.items()},
        "top1_agreement": tokens.top1_agrees.astype(float).mean(),
        "delta_probability": tokens.delta_probability.mean(),
        "delta_probability_rms": (tokens.delta_probability**2).mean() ** 0.5,
    }


def group_rows(
    keys: pd.DataFrame,
    stretches: Stretches,
    tokens: dict[int, pd.DataFrame],
    none: pd.DataFrame,
    unfair: list[tuple[str, str]],
) -> tuple[dict[int, pd.DataFrame], dict[int, pd.DataFrame]]:
    """Return each later model's table, and the same with the figures on which its verdicts rest.

    `tokens` are the token rows of the models that have any, and `none` is an empty such table.
    """
    number, labels = group_numbers(keys) if keys.shape[1] else (np.zeros(len(keys), np.int64), keys[:1])
    n_texts = np.bincount(number)
    members = list(map(stretches.of, _members(number[stretches.text], len(labels))))
    pooled = [pooled_differences(own)[0] for own in members]
    decisive = list(map(judged, members, pooled))
    tables = {}
    judged_tables = {}
    for i in range(1, stretches.bits.shape[1]):
        own = tokens.get(i, none)
        divergences = [divergence_figures(own.iloc[rows]) for rows in _members(number[own.text_id], len(labels))]
        figures = pd.DataFrame([each.iloc[i] for each in pooled]).reset_index(drop=True)
        figures.insert(0, "bits_per_byte_first", [each.bits_per_byte[0] for each in pooled])
        figures.insert(0, "n_texts", n_texts)
        figures = figures.join(pd.DataFrame(divergences))
        deciding = pd.DataFrame([each.iloc[i] for each in decisive]).reset_index(drop=True)
        figures["verdict"] = [verdict_of(row, unfair[i]) for row in deciding.itertuples()]
        tables[i] = pd.concat([_renamed(labels, figures), figures], axis=1)
        judged_tables[i] = tables[i].assign(**dict(deciding.items()))
    return tables, judged_tables


def with_users_columns(table: pd.DataFrame, users: pd.DataFrame) -> pd.DataFrame:
    """`users` has a row for each text."""
    beside = users.iloc[table.text_id].reset_index(drop=True)
    return pd.concat([table, _renamed(beside, table)], axis=1)


def _renamed(users: pd.DataFrame, ours: pd.DataFrame) -> pd.DataFrame:
    """Here our columns keep their names, and one of the user's that has the same gets the prefix input_."""
    taken = {"model", *ours.columns}
    return users.rename(columns={name: f"input_{name}" for name in users.columns if name in taken})


def _members(group: Ints, n_groups: int) -> list[Ints]:
    order = np.argsort(group, kind="stable")
    return np.split(order, np.searchsorted(group[order], np.arange(1, n_groups)))
