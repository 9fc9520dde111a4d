"""What a caller passed, as the strings to score and what goes before each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.text.joining import separator


@dataclass(frozen=True)
class Passages:
    texts: list[str]
    leads: list[str] | None  # each text's context, with the separator after it
    settings: dict[str, Any]


def passages_of(texts: object, context: object, joiner: str | None) -> Passages:
    if joiner is not None and not isinstance(joiner, str):
        raise LogprobeError(f"joiner must be a string, not {joiner!r}.")
    strings = as_strings(texts, "texts")
    settings = {"context": context if context is None or isinstance(context, str) else "one for each text"}
    if context is None:
        return Passages(strings, None, settings | {"joiner": joiner})
    contexts = [context] * len(strings) if isinstance(context, str) else as_strings(context, "context")
    if len(contexts) != len(strings):
        raise LogprobeError(
            f"There are {len(strings):,} texts but {len(contexts):,} contexts. Give one string, or one for each text."
        )
    leads = [before + separator(before, text, joiner) for before, text in zip(contexts, strings, strict=True)]
    return Passages(strings, leads, settings | {"joiner": joiner})


def as_strings(values: object, name: str) -> list[str]:
    """A string or strings as a list. A missing value (None, NaN) is an empty string."""
    if isinstance(values, str):
        return [values]
    if not isinstance(values, Iterable) or isinstance(values, bytes | Mapping | set | pd.DataFrame):
        raise LogprobeError(f"{name} must be a string or a list of strings, not a {type(values).__name__}.")
    strings = list(values)
    for i, value in enumerate(strings):
        if not isinstance(value, str):
            if pd.isna(value) is not True:
                raise LogprobeError(f"{name}[{i}] is a {type(value).__name__}, not a string. Convert it with str().")
            strings[i] = ""
    return strings
