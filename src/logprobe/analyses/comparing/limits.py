"""Limits on a comparison's figures, as a gate."""

import math
from collections.abc import Mapping
from numbers import Real

import pandas as pd

from logprobe.analyses.comparing.verdicts import why_not_comparable
from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of

_OF_SCORES = ("delta_bits_per_byte", "ci_low", "ci_high", "bits_per_byte")
OF_DIVERGENCE = ("kl", "kl_median", "kl_p90", "kl_p99", "kl_p999", "kl_max", "delta_probability_rms", "top1_agreement")
_FLOORS = ("top1_agreement",)

Limits = dict[str, float]


def checked_limits(limits: object) -> Limits:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        raise LogprobeError(f'limits is a dict such as {{"kl": 0.01}}, not {limits!r}.')
    for name, value in limits.items():
        one_of("A limit's name", name, (*_OF_SCORES, *OF_DIVERGENCE))
        if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
            raise LogprobeError(f"The limit on {name} must be a number, not {value!r}.")
    return {name: float(value) for name, value in limits.items()}


def check_measurable(limits: Limits, name: str) -> None:
    """For a model that gets no KL."""
    for limit in (limit for limit in limits if limit in OF_DIVERGENCE):
        raise LogprobeError(
            f"The limit on {limit} can't be checked for {name}: that needs both models live and in memory together, "
            "with the same tokens. Set a limit on delta_bits_per_byte instead."
        )


def check_fair(limits: Limits, names: list[str], unfair: list[tuple[str, str]]) -> None:
    """Refuse to judge by a limit where one model has an advantage over the other."""
    for name, own in zip(names, unfair, strict=True):
        if limits and any(own):
            raise LogprobeError(
                f"{why_not_comparable(names[0], name, own)} So no limit can be checked. Use a tokenizer and an engine "
                "that score all of the text, or texts of which they lose nothing."
            )


def breaches(limits: Limits, models: pd.DataFrame, groups: pd.DataFrame, places: list[str]) -> list[str]:
    """A sentence for each limit that a later model is past, in all or in one of the groups, which `places` name."""
    found = []
    for _, row in models.iloc[1:].iterrows():
        for name, limit in limits.items():
            if pd.isna(row[name]) and row.bits_per_byte < math.inf:
                raise LogprobeError(f"There is too little text to measure {name} for {row.model}. Give more.")
            if _is_past(name, row[name], limit):
                found.append(_sentence(row.model, "", name, row[name], limit))
    for place, (_, row) in zip(places, groups.iterrows(), strict=False):
        if pd.isna(row.bits_per_byte):  # the group has no token that all the models score
            continue
        past = [name for name, limit in limits.items() if _is_past(name, row[name], limit)]
        found += [_sentence(row.model, f" on {place}", name, row[name], limits[name]) for name in past]
    return found


def _is_past(name: str, value: float, limit: float) -> bool:
    """So is a figure that is missing."""
    return not (value >= limit if name in _FLOORS else value <= limit)


def _sentence(model: str, where: str, name: str, value: float, limit: float) -> str:
    if pd.isna(value):
        return f"{model}{where}: {name} can't be measured on that text. Give more of it, or join it to another group."
    side = "below" if name in _FLOORS else "above"
    return f"{model}{where}: {name} is {value:.3g}, {side} the limit of {limit:g}."
