"""What a comparison's report says, in order: the verdict, the groups, and the texts that got worse most."""

from typing import Any

import pandas as pd

from logprobe.core.wording import number

_MOST_GROUPS, _MOST_TEXTS, _MOST_BREACHES = 30, 5, 10
_EXCERPT = 80  # characters

Table = tuple[str, pd.DataFrame]  # with its title


def verdict_lines(models: pd.DataFrame, summary: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [(row.verdict, row.sentence) for row in models.iloc[1:].itertuples()]
    breaches = summary["breaches"]
    lines += [("FAILED", sentence) for sentence in breaches[:_MOST_BREACHES]]
    if len(breaches) > _MOST_BREACHES:
        lines.append(("FAILED", f"And {len(breaches) - _MOST_BREACHES:,} more."))
    if summary["limits"] and not breaches:
        kept = ", ".join(f"{name} {limit:g}" for name, limit in summary["limits"].items())
        lines.append(("passed", f"Within the limits: {kept}."))
    return lines


def group_names(groups: pd.DataFrame) -> list[str]:
    """For each row, or none if there are no groups."""
    keys = groups.iloc[:, 1 : groups.columns.get_loc("n_texts")]
    if not keys.shape[1]:
        return []
    return [", ".join("(none)" if pd.isna(key) else str(key) for key in row) for row in keys.to_numpy()]


def review_tables(groups: pd.DataFrame, texts: pd.DataFrame) -> list[Table]:
    """With one later model, its name is left out."""
    tables = [_groups(groups), _worst_texts(texts)]
    dropped = ["model"] if groups.model.nunique() == 1 else []
    return [(title, table.drop(columns=dropped)) for title, table in tables if len(table)]


def _groups(groups: pd.DataFrame) -> Table:
    names = group_names(groups)
    shown = groups[: len(names)].assign(name=names).sort_values("delta_bits_per_byte", ascending=False)[:_MOST_GROUPS]
    intervals = [_interval(low, high) for low, high in zip(shown.ci_low, shown.ci_high, strict=True)]
    columns = {"model": shown.model, "group": shown.name, "texts": shown.n_texts, "verdict": shown.verdict}
    columns |= {"change": shown.delta_bits_per_byte.map(_signed), "95% interval": intervals}
    if shown.kl.notna().any():
        columns["KL"] = shown.kl.map(number)
    some = f", the worst {_MOST_GROUPS} of {len(names):,}" if len(names) > _MOST_GROUPS else ""
    return f"By group, in bits per byte{some}", pd.DataFrame(columns)


def _worst_texts(texts: pd.DataFrame) -> Table:
    shown = texts[texts.delta_bits_per_byte > 0].nlargest(_MOST_TEXTS, "delta_bits_per_byte")
    excerpts = [text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…" for text in shown.text]
    columns = {"model": shown.model, "text_id": shown.text_id, "change": shown.delta_bits_per_byte.map(_signed)}
    return "The texts that got worse most, in bits per byte", pd.DataFrame(columns | {"text": excerpts})


def _signed(value: float) -> str:
    return number(None) if pd.isna(value) else f"{value:+.3g}"


def _interval(low: float, high: float) -> str:
    return number(None) if pd.isna(low) else f"{low:+.2g} to {high:+.2g}"
