"""`logprobe choose`."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import Contexts, ModelChoice, Output, PlottedOutput, Scoring, SourceFlags, TableFlags
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError, check_unicode

if TYPE_CHECKING:
    import pandas as pd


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
    from logprobe.inputs.names import side_column
    from logprobe.inputs.read import texts_in
    from logprobe.inputs.roles import ContextTemplate
    from logprobe.io.columns import find_column
    from logprobe.io.options import ReadOptions
    from logprobe.io.tables import read_table
    from logprobe.results.display import terminal

    if text and (inputs or len(text) % 2):
        raise LogprobeError("Give a table, or else -t twice for each pair: the good text, then the bad one.")
    check_unicode(text or ())
    named = tuple(name for name in [good, bad, *(group or []), *(contexts.context_column or [])] if name)
    if contexts.context_template:
        named += tuple(ContextTemplate.parse(contexts.context_template).names)
    reading = ReadOptions(named, **asdict(tables), as_table=True).checked()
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
    from logprobe.analyses.choices.choose import choice_lines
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


@with_groups
def predict(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    k: Annotated[int, option("Prediction", "How many to list.", "-k", "--k", show_default=True)] = 10,
    unit: Annotated[
        Literal["token", "word"], option("Prediction", "Tokens, or whole words.", show_default=True)
    ] = "token",
    candidates: Annotated[
        list[str] | None, option("Prediction", "Your own words to weigh: is,are. Repeat it for words with commas.")
    ] = None,
    candidate_column: Annotated[
        list[str] | None, option("Prediction", "A column with each row's own candidate. May be repeated.")
    ] = None,
    norms: Annotated[
        bool, option("Prediction", "Weigh people's completions in cloze norms: Answer_1, Percent_1…", "--norms")
    ] = False,
    contexts: Contexts,
    scoring: Annotated[dict[str, Any], Takes("window", "markers", "temperature", "bos", "word_boundary")],
    out: Output,
    progress: shared.Progress = None,
) -> None:
    """List the likeliest next tokens or words, or the fillers of a ___, or weigh your own candidates."""
    from logprobe.inputs.documents import make_documents
    from logprobe.results.lines import first_prompt, input_lines

    texts = source.read(**contexts.roles)
    prompts = make_documents(texts, **contexts.options, use="prompts")
    destination = out.checked(texts)
    if candidates and len(candidates) == 1 and candidates[0].strip(", "):
        candidates = [word.strip() for word in candidates[0].split(",")]
    asked: dict[str, Any] = {"candidates": candidates, "candidate_column": candidate_column, "norms": norms}
    predictions = logprobe.predict(
        choice.load(), texts, k=k, unit=unit, **asked, **contexts.options, **scoring, progress=progress
    )
    figures = [("model", choice.model), *input_lines(prompts.settings | {"first_text": first_prompt(prompts)})]
    if norms:
        figures += _agreement_lines(predictions)
    destination.deliver(predictions, figures)


def _agreement_lines(predictions: "pd.DataFrame") -> list[tuple[str, str]]:
    from logprobe.core.wording import number, plural
    from logprobe.results.rows import our_column

    names = ["text_id", "share", "probability"]
    table = predictions[[our_column(predictions, name) for name in names]].set_axis(names, axis=1).dropna()
    pearson, spearman = (table.corr(method).share.probability for method in ("pearson", "spearman"))
    return [
        ("input", f"{plural(table.text_id.nunique(), 'text')}, {plural(len(table), 'completion')}"),
        ("correlation", f"of share and probability: Pearson {number(pearson)}, Spearman {number(spearman)}"),
    ]
