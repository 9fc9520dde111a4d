"""`logprobe regress`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.compare import Models
from logprobe.cli.designs import MethodsFlag, corrected
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import WINDOWS, Contexts, PlottedOutput, SourceFlags, refuse_for_saved
from logprobe.cli.options import option

if TYPE_CHECKING:
    import pandas as pd

    from logprobe import Texts

By = Literal["model", "lag", "row"]
_PANEL = "Regression"


@with_groups
def regress(
    *,
    source: SourceFlags,
    contexts: Contexts,
    group: shared.Group = None,
    order: shared.Order = None,
    position: Annotated[
        list[str] | None, option("Tables", "For a sentence in each row: a column with the timed word's number, from 1.")
    ] = None,
    times: Annotated[str, option(_PANEL, "The column of reading times, in milliseconds.")],
    lags: Annotated[int, option(_PANEL, "How many earlier words may spill over.", show_default=True)] = 3,
    language: Annotated[str | None, option(_PANEL, "Of the word frequencies, such as de. By default en.")] = None,
    frequency: Annotated[str | None, option(_PANEL, "A column of your own word frequencies or counts.")] = None,
    keep_zeros: Annotated[bool, option(_PANEL, "Fit times of 0, which mark skipped words.", "--keep-zeros")] = False,
    choice: Models,
    scoring: Annotated[dict[str, Any], Takes(*WINDOWS, "temperature", "word_boundary")],
    by: Annotated[
        By | None, option("Output", "The table to write. By default a row for each model; row is for a mixed model.")
    ] = None,
    out: PlottedOutput,
    methods: MethodsFlag,
    progress: shared.Progress = None,
) -> None:
    """Regress reading times on surprisal, for one model or several. INPUT may be folders of saved scores."""
    from logprobe.cli.output import deliver_all, rescuing
    from logprobe.results.display import terminal
    from logprobe.results.lines import input_lines

    roles = {"group": group, "order": order, "position": position}
    choice, source = choice.or_saved(source)
    models = choice.each(least=1)
    texts = None
    as_typed = source.as_typed
    if all(isinstance(each, logprobe.Scores) for each in models):
        refuse_for_saved(
            replace(source, as_typed=False), contexts, scoring, **roles, dtype=choice.dtype, revision=choice.revision
        )
    else:
        texts = source.read(**contexts.roles, **roles)
        _check(texts, times, lags, language, frequency)
    destination = out.checked(texts)
    methods.check()

    def scored(model: Any) -> logprobe.Scores:
        if isinstance(model, logprobe.Scores):
            return model
        assert texts is not None
        loaded = logprobe.load(**asdict(model))
        return logprobe.score(loaded, texts, **contexts.options, **corrected(scoring, loaded, texts), progress=progress)

    runs = list(map(scored, models))
    with rescuing(runs[0]):
        fit = logprobe.fit_reading_times(
            runs,
            times=times,
            lags=lags,
            language=language,
            frequency=frequency,
            keep_zeros=keep_zeros,
            as_typed=as_typed,
        )
    table = {"lag": fit.slopes, "row": fit.rows}.get(by or "model", fit.table)
    figures = _fit_lines(fit.summary, fit.table) + _model_lines(fit.table, fit.summary["unit"])
    figures += input_lines(runs[0].settings)
    picture = terminal.figures(figures) if table is fit.table else None
    deliver_all(
        lambda: destination.deliver(table, figures, picture, is_whole=picture is not None),
        lambda: destination.draw(fit.plot),
        lambda: methods.write(fit.methods),
    )


def _check(texts: "Texts", times: str, lags: int, language: str | None, frequency: str | None) -> None:
    """Refuse before the models run what would fail after."""
    from logprobe.analyses.studies.predictors import check_layout, known_language, numbers_in_column
    from logprobe.inputs.arrangement import arrangement_of
    from logprobe.inputs.checks import check_times

    arrangement = arrangement_of(texts)
    table = arrangement.table
    check_layout(asdict(arrangement.roles), lags)
    typed = numbers_in_column(table.frame, times, table.place)
    if not arrangement.roles.as_typed:
        check_times(typed, times, table.place)
    if frequency is None:
        known_language(language)
    else:
        numbers_in_column(table.frame, frequency, table.place)


def _fit_lines(summary: dict[str, Any], table: "pd.DataFrame") -> list[tuple[str, str]]:
    from logprobe.core.wording import plural

    reasons = {"n_without_time": "without a time", "n_zero": "skipped", "n_without_lag": "without a lag"}
    dropped = ", ".join(f"{summary[key]:,} {reason}" for key, reason in reasons.items() if summary[key])
    fitted = f"{table.n_rows[0]:,} of {plural(summary['n_rows'], 'row')}, {plural(table.n_words[0], 'word')}"
    frequencies = f"frequency ({summary['language'] or summary['frequency']})"
    return [
        ("fitted", f"{fitted} ({dropped})" if dropped else fitted),
        ("baseline", f"length × {frequencies}, at lags 0 to {summary['lags']}"),
        ("intervals", f"95%, over {summary['errors_over']}"),
    ]


def _model_lines(table: "pd.DataFrame", unit: str) -> list[tuple[str, str]]:
    figures = {
        "slope": ("slope", f"{unit} a bit", "#.3g"),
        "spillover": ("spillover", f"{unit} a bit", "#.3g"),
        "delta_loglik": ("held-out gain", "nats a row", ".4f"),
        "versus_first": ("versus first", "nats a row", "+.4f"),
    }
    lines = []
    for i, row in table.dropna(axis="columns").iterrows():
        lines.append(("model", row.model))
        for name, (label, of, form) in figures.items():
            if name in row and (i or name != "versus_first"):
                interval = f"{row[f'{name}_low']:{form}} to {row[f'{name}_high']:{form}}"
                lines.append((f"  {label}", f"{row[name]:{form}} {of} ({interval})"))
    return lines
