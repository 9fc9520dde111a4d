"""The summary of scores, as lines for people."""

from typing import Any

import pandas as pd

from logprobe.display.figures import number, perplexity_interval, plural
from logprobe.scores.conditions import is_pseudo, perplexity_name

_SHOWN = 40  # characters
_FIGURES = {  # each one's label and unit
    "cross_entropy": ("cross-entropy", " nats a token"),
    "word_perplexity": ("word perplexity", ""),
    "bits_per_byte": ("bits per byte", ""),
    "bits_per_character": ("bits per character", ""),
}


def summary_lines(summary: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    """(label, value) pairs. Figures that the run doesn't have are left out."""
    counted = summary.get("analysed") or f"{summary['n_scored']:,} of {plural(summary['n_tokens'], 'token')} scored"
    unknown = f", {summary['n_unknown']:,} unknown" if summary["n_unknown"] else ""
    low = summary["perplexity_low"]
    high = summary["perplexity_high"]
    interval = "" if low is None else f"  ({perplexity_interval(low, high)})"
    if summary.get("representative") is False:
        interval = f"  (select={settings['select']}: not representative of the whole text)"
    lines = [
        model_line(settings),
        ("input", f"{plural(summary['n_texts'], 'text')}, {plural(summary['n_words'], 'word')}, {counted}{unknown}"),
        (perplexity_name(settings), number(summary["perplexity"]) + interval),
    ]
    for name, (label, unit) in _FIGURES.items():
        if summary[name] is not None:
            error = summary[f"{name}_se"]
            margin = "" if error is None else f" ± {number(error)}"
            lines.append((label, number(summary[name]) + margin + unit))
    if summary.get("top1_accuracy") is not None:
        lines.append(("accuracy", f"top-1 {summary['top1_accuracy']:.1%}, top-5 {summary['top5_accuracy']:.1%}"))
    if summary.get("gain_bits") is not None:
        gain = f"{number(summary['gain_bits'])} bits, {number(summary['gain_bits_per_word'])} a word"
        lines.append(("context gain", gain))
    return lines


def critical_lines(rows: pd.DataFrame, columns: list[Any]) -> list[tuple[str, str]]:
    """The first critical words of each text column. Ours are the last columns that are named for them."""
    ours = [name for name in rows.columns if str(name).endswith("critical_word")][-len(columns) :]
    lines = []
    for column, name in zip(columns, ours, strict=True):
        words = rows[name].dropna().drop_duplicates().head(5)
        lines.append(("critical words", f"{column}: {' '.join(words.str.slice(0, 30))} …"))
    return lines


def first_text_lines(tables: dict[str, pd.DataFrame], settings: dict[str, Any]) -> list[tuple[str, str]]:
    """As the model saw it, if it came from a table or has a context: that is where a slip would show."""
    contexts = tables.get("contexts", pd.DataFrame({"text_id": [], "context": []}))
    context = "".join(contexts.context[contexts.text_id == 0][:1])
    is_from_table = len(tables.get("rows", ())) and settings["input"]["column"] != ["text"]
    if not len(tables["texts"]) or not (context or is_from_table or "regions" in tables):
        return []
    text = tables["texts"].text.iloc[0]
    shown = "…" * (len(context) > _SHOWN) + context[-_SHOWN:] + text[: 2 * _SHOWN] + "…" * (len(text) > 2 * _SHOWN)
    return [("first text", shown.replace("\n", "↵"))]


def prediction_lines(predictions: pd.DataFrame | None) -> list[tuple[str, str]]:
    if predictions is None:
        return []
    suites = predictions.groupby("suite", sort=False).holds.agg(["sum", "count"]).itertuples()
    return [("predictions", f"hold for {n_true:,} of {plural(n, 'item')} of {suite}") for suite, n_true, n in suites]


def model_line(settings: dict[str, Any]) -> tuple[str, str]:
    method = f", {settings['method']}" if is_pseudo(settings) else ""
    bias = f", {settings['bias']} bias × {settings['bias_scale']:g}" if settings.get("bias") else ""
    return "model", f"{settings['model']} ({settings['dtype']}{method}{bias})"
