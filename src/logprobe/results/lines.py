"""The summary of scores, as lines for people."""

from typing import Any

import pandas as pd

from logprobe.core.wording import number, perplexity_interval, plural
from logprobe.inputs.documents import Documents
from logprobe.io.columns import listed
from logprobe.results.base import Lines, Verbatim
from logprobe.results.runs import is_pseudo, perplexity_name
from logprobe.results.settings import InputSettings, Settings

_SHOWN = 40  # characters
_FIGURES = {  # each one's label and unit
    "cross_entropy": ("cross-entropy", " nats a token"),
    "word_perplexity": ("word perplexity", ""),
    "bits_per_byte": ("bits per byte", ""),
    "bits_per_character": ("bits per character", ""),
}


def summary_lines(summary: dict[str, Any], settings: dict[str, Any]) -> Lines:
    """Return the summary of scores as labels and values. Figures that the run doesn't have are left out."""
    counted = summary.get("analysed") or f"{summary['n_scored']:,} of {plural(summary['n_tokens'], 'token')} scored"
    unknown = f", {summary['n_unknown']:,} unknown" if summary["n_unknown"] else ""
    interval = _interval(summary, "perplexity")
    if summary.get("representative") is False:
        interval = f"  (select={Settings.of(settings).select}: not representative of the whole text)"
    lines = [
        model_line(settings),
        ("input", f"{plural(summary['n_texts'], 'text')}, {plural(summary['n_words'], 'word')}, {counted}{unknown}"),
        (perplexity_name(settings), number(summary["perplexity"]) + interval),
    ]
    for name, (label, unit) in _FIGURES.items():
        if summary[name] is not None:
            error = summary[f"{name}_se"]
            margin = "" if error is None else f" ± {number(error)}"
            if name == "word_perplexity":  # its error is symmetric only on the log scale
                margin = _interval(summary, name)
            lines.append((label, number(summary[name]) + margin + unit))
    if summary.get("top1_accuracy") is not None:
        lines.append(("accuracy", f"top-1 {summary['top1_accuracy']:.1%}, top-5 {summary['top5_accuracy']:.1%}"))
    if summary.get("gain_bits") is not None:
        gain = f"{number(summary['gain_bits'])} bits, {number(summary['gain_bits_per_word'])} a word"
        lines.append(("context gain", gain))
    return lines + input_lines(settings)


def _interval(summary: dict[str, Any], name: str) -> str:
    low = summary.get(f"{name}_low")
    return "" if low is None else f"  ({perplexity_interval(low, summary[f'{name}_high'])})"


def critical_lines(rows: pd.DataFrame, columns: list[Any]) -> Lines:
    """Return the first critical words of each text column. Ours are the last columns that are named for them."""
    ours = [name for name in rows.columns if str(name).endswith("critical_word")][-len(columns) :]
    lines: Lines = []
    for column, name in zip(columns, ours, strict=True):
        words = rows[name].dropna().drop_duplicates().head(5)
        lines.append(("critical words", Verbatim(f"{column}: {' '.join(words.str.slice(0, 30))} …")))
    return lines


def first_text(context: str, text: str) -> str:
    """Return the end of the context and the start of the text, as the model saw them."""
    return "…" * (len(context) > _SHOWN) + context[-_SHOWN:] + text[: 2 * _SHOWN] + "…" * (len(text) > 2 * _SHOWN)


def first_prompt(documents: Documents) -> str | None:
    """Return the start and the end of the first prompt, if the prompts are strings."""
    if not documents.texts:
        return None
    prompt = (documents.leads or [""])[0] + documents.texts[0]
    return prompt if len(prompt) <= 3 * _SHOWN else f"{prompt[:_SHOWN]}…{prompt[-2 * _SHOWN :]}"


def input_lines(settings: dict[str, Any]) -> Lines:
    """Return which columns were read, and the first text if it has a table or a context: a slip would show there."""
    run = Settings.of(settings)
    roles = run.input or InputSettings()
    lines: Lines = []
    if roles.column not in ([], ["text"]) or roles.group or roles.region_marker or roles.context_column:
        texts = listed(roles.column) + (f", each before {roles.ending!r}" if roles.ending else "")
        contexts = f" after {listed(roles.context_column)}" if roles.context_column else ""
        order = f" in the order of {roles.order!r}" if roles.order else ""
        lines.append(("columns", Verbatim(texts + contexts + order)))
    if run.media:
        lines.append(("given", Verbatim(run.media + (f", language {run.language}" if run.language else ""))))
    if run.first_text and (lines or run.context_hash or run.context):
        lines.append(("first text", Verbatim(run.first_text.replace("\n", "↵"))))
    return lines


def prediction_lines(predictions: pd.DataFrame | None) -> Lines:
    """Return for how many items of each suite the predictions hold."""
    if predictions is None:
        return []
    suites = predictions.groupby("suite", sort=False).holds.agg(["sum", "count"]).itertuples()
    return [("predictions", f"hold for {n_true:,} of {plural(n, 'item')} of {suite}") for suite, n_true, n in suites]


def model_line(settings: dict[str, Any]) -> tuple[str, str]:
    """Return the model's name and how it was run."""
    run = Settings.of(settings)
    method = f", {run.method}" if is_pseudo(settings) else ""
    bias = f", {run.bias} bias × {run.bias_scale:g}" if run.bias else ""
    return "model", f"{run.model} ({run.dtype}{method}{bias})"
