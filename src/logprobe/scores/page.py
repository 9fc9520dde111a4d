"""Scores as the data that the page draws. docs/routes.md describes it."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.display.page import page
from logprobe.display.palette import Look
from logprobe.errors import warn
from logprobe.files.writing.values import finite, plain_values
from logprobe.ragged import bounds_of

_LOWEST = -1e30  # JSON has no infinity, and null would mean unscored
_DECIMALS = {"logprob": 6, "entropy_bits": 4, "top_logprobs": 4}
_SETTINGS = ("model", "kind", "dtype", "temperature", "method", "mask_probability", "select", "seed")
_MANY_TOKENS = 500_000  # about 80 MB


def page_data(
    tables: dict[str, pd.DataFrame], summary: dict[str, Any] | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """The texts are joined by line breaks into one string, and every offset is into that."""
    texts = tables["texts"]
    words = tables["words"]
    tokens = tables["tokens"]
    strings = texts.text.tolist()
    base = bounds_of([len(text) + 1 for text in strings])
    first_word = bounds_of(texts.n_words.to_numpy())

    def spans(table: pd.DataFrame) -> dict[str, list[int]]:
        return {edge: (table[edge] + base[table.text_id]).tolist() for edge in ("start", "end")}

    columns = spans(tokens)
    columns["token_id"] = tokens.token_id.tolist()
    columns["word"] = np.where(tokens.word_index < 0, -1, tokens.word_index + first_word[tokens.text_id]).tolist()
    columns |= score_columns(tokens)
    if "selection_order" in tokens:
        columns["order"] = tokens.selection_order.tolist()
    steering = {"bias": settings.get("bias"), "bias_scale": settings.get("bias_scale", 1.0)}
    return {
        "string": "\n".join(strings),
        "length": max(0, int(base[-1]) - 1),
        "texts": {"start": base[:-1].tolist(), "n_tokens": texts.n_tokens.tolist()},
        "words": spans(words),
        "tokens": columns,
        "n_unknown": int(texts.n_unknown.sum()),
        "summary": finite(summary),
        "settings": {key: settings[key] for key in _SETTINGS} | steering,
    }


def score_columns(tokens: pd.DataFrame) -> dict[str, list[Any]]:
    """Those of the token table's score columns that it has, rounded to keep the page small."""

    def rounded(name: str) -> pd.Series:
        if name not in _DECIMALS:
            return tokens[name]
        if name == "top_logprobs":
            return tokens[name].map(lambda row: np.maximum(row, _LOWEST).round(_DECIMALS[name]), na_action="ignore")
        return tokens[name].clip(lower=_LOWEST).round(_DECIMALS[name])

    names = ("logprob", "entropy_bits", "rank", "top_tokens", "top_logprobs")
    return {name: plain_values(rounded(name)) for name in names if name in tokens}


def versus_data(models: pd.DataFrame, i: int, words: pd.DataFrame) -> dict[str, Any]:
    """Model i of a comparison, for the difference view: its figures, and the log-probability of each word."""
    figures = models[["model", "bits_per_byte", "delta_bits_per_byte", "ci_low", "ci_high", "verdict", "sentence"]]
    return finite(figures.to_dict("records")[i]) | score_columns(words[["logprob"]])


def saved_page(
    tables: dict[str, pd.DataFrame],
    summary: dict[str, Any],
    settings: dict[str, Any],
    look: Look,
    most_tokens: int | None = None,
    versus: list[dict[str, Any]] | None = None,
    review: dict[str, Any] | None = None,
) -> str:
    """A page that holds its scores. Its slider, if it has one, reaches up to the share that was analysed."""
    n_tokens = len(tables["tokens"])
    if most_tokens is not None and n_tokens > most_tokens:
        data = page_data(_beginning(tables, most_tokens), None, settings)
        data["tokens"].pop("order", None)
        data["note"] = f"This is the first {most_tokens:,} of {n_tokens:,} tokens. Scores.to_html writes them all."
    else:
        if n_tokens > _MANY_TOKENS:
            warn(
                f"A page of {n_tokens:,} tokens is large, and may be too much for a browser. Tables have no such limit."
            )
        data = page_data(tables, summary, settings)
    if versus:
        n_words = len(data["words"]["start"])
        data["versus"] = [each | {"logprob": each["logprob"][:n_words]} for each in versus]
    if review:
        data["review"] = review
    share = float(np.ceil(round(100 * (settings["mask_probability"] or 1), 6)) / 100)  # the slider's steps are 0.01
    slider = {"mask_probability": share, "mask_probability_range": [0.01, share]}
    return page({"data": data, "options": look.for_page() | slider})


def _beginning(tables: dict[str, pd.DataFrame], n_tokens: int) -> dict[str, pd.DataFrame]:
    tokens = tables["tokens"].head(n_tokens)
    last = tokens.iloc[-1]
    words = tables["words"]
    in_last_text = (words.text_id == last.text_id) & (words.word_index <= last.word_index)
    words = words[(words.text_id < last.text_id) | in_last_text]
    texts = tables["texts"].head(last.text_id + 1).copy()
    texts.loc[last.text_id, "text"] = texts.text[last.text_id][: max([last.end, *words.end.iloc[-1:]])]
    texts["n_tokens"] = np.bincount(tokens.text_id)
    return {"tokens": tokens, "words": words, "texts": texts}
