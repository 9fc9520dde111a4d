"""`logprobe pairs`."""

from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import Contexts, ModelChoice, PlottedOutput, Scoring, TableFlags
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError, check_unicode


@with_groups
def pairs(
    *,
    inputs: shared.Inputs = None,
    text: Annotated[list[str] | None, option("Input", "A good text, then its bad twin.", "--text", "-t")] = None,
    good: Annotated[str | None, option("Tables", "The column of good texts. By default the one named so.")] = None,
    bad: Annotated[str | None, option("Tables", "The column of bad texts. By default the one named so.")] = None,
    group: Annotated[list[str] | None, option("Tables", "A column to report accuracy by. May be repeated.")] = None,
    tables: TableFlags,
    contexts: Contexts,
    choice: ModelChoice,
    reference: Annotated[str | None, option("Model", "A second model: compare by DPO's implicit reward.")] = None,
    scoring: Scoring,
    criterion: Annotated[
        str, option("Fair scores", "What to compare: logprob, slor, norm_lp or pen_lp.", show_default=True)
    ] = "logprob",
    unigrams: shared.Unigrams = None,
    by: Annotated[Literal["row", "group"] | None, option("Output", "The table to write. By default your rows.")] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Measure how often a model prefers the good text of a minimal pair."""
    import pandas as pd

    from logprobe.analyses.choices.pairs import pair_lines
    from logprobe.cli.inputs import sources
    from logprobe.inputs.columns import side_column
    from logprobe.inputs.read import texts_in
    from logprobe.inputs.templates import Template
    from logprobe.io.columns import find_column
    from logprobe.io.inputs import read_table
    from logprobe.io.record import Reading
    from logprobe.results.display import terminal

    if text and (inputs or len(text) % 2):
        raise LogprobeError("Give a table, or else -t twice for each pair: the good text, then the bad one.")
    check_unicode(text or ())
    named = tuple(name for name in [good, bad, *(group or []), *(contexts.context_column or [])] if name)
    if contexts.context_template:
        named += tuple(Template.parse(contexts.context_template).names)
    reading = Reading(named, **asdict(tables), as_table=True).checked()
    given = pd.DataFrame({"good": text[::2], "bad": text[1::2]}) if text else sources(inputs, None)
    table = read_table(given, reading)
    columns = [good or side_column(table.frame.columns, "good"), bad or side_column(table.frame.columns, "bad")]
    texts = texts_in(table, column=columns, as_typed=tables.as_typed, **contexts.roles)
    keys = [find_column(table.frame.columns, name, table.name) for name in group or []]
    corpus = None if unigrams is None else logprobe.read(unigrams)
    destination = out.checked(texts, corpus)

    if reference is not None and corpus is not None:
        raise LogprobeError("With a reference the criterion is the reward. Leave out --unigrams.")
    model: Any = choice.load() if reference is None else choice.stored()
    base: Any = reference and replace(choice, model=reference, revision=None).stored()
    result = logprobe.pairs(
        model,
        texts,
        reference=base,
        group=keys or None,
        criterion=criterion,
        unigrams=None if corpus is None else logprobe.unigrams(model, corpus),
        **contexts.options,
        **scoring,
        progress=progress,
    )
    figures = pair_lines(result.summary, result.settings)
    if keys and by != "group":
        figures = [*_group_lines(result.groups, len(keys)), *figures]
    own = [find_column(table.frame.columns, name, table.name) for name in columns]
    shown = result.table[[*own, *result.table.columns[table.frame.shape[1] :]]]
    if keys:
        shown = shown.head(10)
    if by is None:
        destination.deliver(result.table, figures, terminal.rows(shown))
    else:
        destination.deliver({"group": result.groups, "row": result.table}[by], figures)
    destination.draw(result.plot)


def _group_lines(groups: Any, n_keys: int) -> list[tuple[str, str]]:
    lines = []
    for row in groups.head(100).itertuples(index=False):
        n_pairs, _, n_ties, _, accuracy, low, high = row[n_keys : n_keys + 7]
        ties = f", {n_ties:,} tied" if n_ties else ""
        lines.append(
            (", ".join(map(str, row[:n_keys])), f"{accuracy:6.1%}  ({low:.1%} to {high:.1%}) of {n_pairs:,}{ties}")
        )
    return lines
