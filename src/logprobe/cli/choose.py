"""`logprobe choose`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import Contexts, ModelChoice, PlottedOutput, SourceFlags
from logprobe.cli.options import option

_QUESTIONS = "Questions"


@dataclass(frozen=True)
class QuestionFlags:
    answer: Annotated[str | None, option(_QUESTIONS, "The column with the right choice's index, letter or text.")] = (
        None
    )
    answer_is: Annotated[
        str | None, option(_QUESTIONS, "If that is ambiguous: index (from 0), number, letter, text, column or flag.")
    ] = None
    group: Annotated[list[str] | None, option(_QUESTIONS, "A column to report accuracy by. May be repeated.")] = None
    shots: Annotated[int | None, option(_QUESTIONS, "How many examples to show. By default all.")] = None
    blank: Annotated[str | None, option(_QUESTIONS, "The mark in the context where a choice goes, if it is not _.")] = (
        None
    )
    last_word: Annotated[bool, option(_QUESTIONS, "Test each text's last word, as in LAMBADA.", "--last-word")] = False
    pmi: Annotated[bool, option(_QUESTIONS, "Also score each choice alone, in a second pass.", "--pmi/--no-pmi")] = True
    question: Annotated[
        list[str] | None, option("Reranking", "With a row for each choice: a column that tells its question.")
    ] = None
    first_pass: Annotated[list[str] | None, option("Reranking", "The column of another system's scores.")] = None
    weight: Annotated[float, option("Reranking", "What the model's score counts beside those.", show_default=True)] = (
        1.0
    )


@with_groups
def choose(
    *,
    source: SourceFlags,
    contexts: Contexts,
    asking: QuestionFlags,
    examples: Annotated[str | None, option(_QUESTIONS, "A table like INPUT, whose questions are shown first.")] = None,
    choice: ModelChoice,
    scoring: Annotated[dict[str, Any], Takes("window", "markers", "bos", "eos", "temperature")],
    by: Annotated[
        Literal["row", "choice", "group"] | None, option("Output", "The table to write. By default your questions.")
    ] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Answer multiple-choice questions, or rerank a list of candidates."""
    from logprobe.analyses.choices.accuracy import labelled, with_interval
    from logprobe.analyses.choices.chosen import choice_lines
    from logprobe.results.display import terminal

    questions = source.read(**contexts.roles)
    shown = None if examples is None else replace(source, inputs=[examples], text=None).read(**contexts.roles)
    destination = out.checked(questions, shown)
    given: Any = [[*source.text]] if source.text and not asking.last_word else questions
    model: Any = choice.stored()
    result = logprobe.choose(
        model,
        given,
        examples=shown,
        **vars(asking),
        **contexts.options,
        **scoring,
        as_typed=source.as_typed,
        progress=progress,
    )
    figures = choice_lines(result.summary, result.settings)
    if by != "group":
        groups = labelled(result.groups, result.summary).dropna(subset="accuracy").head(100).itertuples()
        figures[:0] = [(row.label, with_interval(row.accuracy, row.accuracy_low, row.accuracy_high)) for row in groups]
    if by is None:
        ours = result.table.filter(regex="^(lp_)*(chosen|chosen_text|word|logprob|correct)$")
        destination.deliver(result.table, figures, terminal.rows(ours.head(10)))
    else:
        destination.deliver({"row": result.table, "choice": result.choices, "group": result.groups}[by], figures)
    destination.draw(result.plot)
