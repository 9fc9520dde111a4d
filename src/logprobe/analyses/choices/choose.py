"""`logprobe.choose`: multiple choice, reranking, and a passage's last word."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.accuracy import TIE, accuracy_chart, by_group, on_copies, with_interval
from logprobe.analyses.choices.prompts import after_joiner, contexts_of, scored_after, worked_examples
from logprobe.analyses.choices.questions import (
    Layout,
    Questions,
    as_texts,
    first_pass_scores,
    questions_in,
    right_choices,
)
from logprobe.core.arrays import Bools, Ints, numbered
from logprobe.core.errors import LogprobeError
from logprobe.core.statistics import exp, wilson
from logprobe.core.wording import number, plural
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.inputs.arrangement import Texts
from logprobe.inputs.documents import Documents, input_settings
from logprobe.inputs.tokens.tokenizing import check_markers
from logprobe.io.columns import Names
from logprobe.io.table import renumber_rows
from logprobe.results.groups import group_keys
from logprobe.results.lines import first_text, input_lines, model_line
from logprobe.results.rows import attach_columns
from logprobe.scoring.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDINGS = {"": "accuracy", "_norm": "by character", "_pmi": "by PMI", "_first_pass": "first pass alone"}


@dataclass(frozen=True, eq=False, repr=False)
class Choices:
    """What `logprobe.choose` returns.

    Attributes:
        table: Your row for each question, with the index that is `chosen`, `chosen_text`, and whether it is `correct`.
            In a `tie` the first of the likeliest is named, and `credit` is the share of those that are right.
            Columns that end in `_norm`, `_pmi` or `_first_pass` say the same for those ways of choosing.
        choices: A row for each choice, with its `logprob` and other scores, and its `rank` and `share` in its question.
        groups: A row for each group, with the figures of `summary`. One row if there are no groups.
        summary: `n_questions` that have an answer and a score, `n_unscored`, `n_ties`, `chance`, and `accuracy`,
            `accuracy_norm` and `accuracy_pmi`, each with a 95% interval such as `accuracy_low` and `accuracy_high`. A
            figure that doesn't apply is None. For last words, also their `perplexity`. The `n_copies` rows that repeat
            a question count in none of them.
        settings: All that is needed to repeat the run.
    """

    table: pd.DataFrame
    choices: pd.DataFrame
    groups: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each group's accuracy and interval, best first. `path` may end in png, svg or pdf."""
        if self.summary["accuracy"] is None:
            raise LogprobeError("There is no accuracy to plot. Name the column of answers with answer=.")
        ends = ("accuracy_low", "accuracy_high")
        return accuracy_chart(self.groups, self.summary, ends, "All questions", self.summary["chance"] or 0, path)

    def __repr__(self) -> str:
        lines = choice_lines(self.summary, self.settings)
        return "\n".join(["Choices", *(f"  {label:<18}{value}" for label, value in lines)])


def among_choices(
    asked: Questions,
    scored: pd.DataFrame,
    criteria: pd.DataFrame,
    right: Bools | None,
    keys: pd.DataFrame,
    settings: dict[str, Any],
) -> Choices:
    """`criteria` has a column for each way of choosing. A tie of k choices with the right one counts 1/k."""
    question = asked.question
    every = pd.RangeIndex(len(asked.frame))
    main = "score" if "score" in criteria else "logprob"
    ways = {"": criteria[main]} | {
        f"_{name}": criteria[name] for name in ("norm", "pmi", "first_pass") if name in criteria
    }
    is_whole = scored.logprob.notna().groupby(question).transform("all")
    is_whole &= scored.n_unknown.groupby(question).transform("nunique") == 1  # an unknown token makes a choice too good
    outcome = pd.DataFrame({"n_choices": np.diff(asked.bounds)})
    credits = {}
    for ending, values in ways.items():
        values = values[is_whole].fillna(-np.inf)
        of = question[is_whole]
        best = values.groupby(of).idxmax()
        rounding = TIE / 100 if ending in ("_norm", "_first_pass") else TIE
        is_top = values >= values.groupby(of).transform("max") - rounding
        outcome[f"chosen{ending}"] = pd.Series(asked.number[best], best.index, "Int64").reindex(every)
        if not ending:
            outcome["chosen_text"] = pd.Series([asked.choices[i] for i in best], best.index, "str")
            outcome["tie"] = (is_top.groupby(of).sum() > 1).astype("boolean")
        if right is not None:
            has_answer = np.bincount(question, right, len(every)) > 0
            credit = pd.Series(right[is_whole][is_top]).groupby(of[is_top]).mean().reindex(every).where(has_answer)
            outcome[f"correct{ending}"] = (credit == 1).astype("boolean").mask(credit.isna())
            credits[f"credit{ending}"] = credit
    total = criteria[main].where(is_whole)
    weights = np.exp(total - total.groupby(question).transform("max"))
    ours = {"question_id": question, "choice": asked.number, "choice_text": asked.choices, "n_tokens": scored.n_tokens}
    ours |= dict(criteria.rename(columns={"norm": "logprob_per_character"}).items())
    ours["rank"] = total.groupby(question).rank(method="first", ascending=False).astype("Int64")
    ours["share"] = weights / weights.groupby(question).transform("sum")
    figures = outcome.assign(item=_items(asked, right, criteria.get("first_pass")), **credits)
    if right is not None:
        ours["is_answer"] = right
        outcome["credit"] = credits["credit"]
        figures["chance"] = pd.Series(right).groupby(question).mean()
    summary, groups = by_group(figures, keys, _figures)
    return Choices(attach_columns(asked.frame, dict(outcome.items())), _beside(asked, ours), groups, summary, settings)


def last_words(asked: Questions, scored: pd.DataFrame, keys: pd.DataFrame, settings: dict[str, Any]) -> Choices:
    credit = scored.credit.mask(scored.logprob.isna() | (scored.n_unknown > 0))
    outcome = pd.DataFrame({"word": asked.texts, "n_tokens": scored.n_tokens, "logprob": scored.logprob})
    for name, values in {"correct": credit == 1, "tie": (credit > 0) & (credit < 1)}.items():
        outcome[name] = values.astype("boolean").mask(credit.isna())
    outcome["credit"] = credit
    summary, groups = by_group(outcome.assign(item=_items(asked)), keys, _figures)
    table = attach_columns(asked.frame, dict(outcome.items()))
    return Choices(table, table, groups, summary, settings)


def _items(asked: Questions, *more: Any) -> Ints:
    """Return a number for each question, which it shares with those that have the same choices and `more`."""
    choices = list(zip(asked.contexts, asked.texts, *(each for each in more if each is not None), strict=True))
    return numbered(tuple(choices[first:stop]) for first, stop in pairwise(asked.bounds))


def _beside(asked: Questions, ours: dict[str, Any]) -> pd.DataFrame:
    """After the user's row for each choice, or else its question's without the choices."""
    source = asked.source
    if source.lists is None and len(source.roles.column) == 1:
        return attach_columns(source.table.frame.iloc[asked.row], ours)
    frame = renumber_rows(asked.frame).drop(columns=source.roles.column)
    return attach_columns(frame.iloc[asked.question], ours).reset_index(drop=True)


def _figures(outcome: pd.DataFrame) -> dict[str, Any]:
    counted = outcome.dropna(subset="correct" if "correct" in outcome else "chosen")
    figures: dict[str, Any] = {"n_questions": len(counted), "n_unscored": len(outcome) - len(counted)}
    figures["n_ties"] = int(counted.tie.sum())
    figures["chance"] = float(counted.chance.mean()) if "chance" in counted and len(counted) else None
    for ending in ("", "_norm", "_pmi", *["_first_pass"] * ("chosen_first_pass" in outcome)):
        names = [f"accuracy{ending}{end}" for end in ("", "_low", "_high")]
        figures |= dict.fromkeys(names)
        if f"correct{ending}" in counted and len(counted):
            n_correct = float(counted[f"credit{ending}"].sum())
            figures |= zip(names, [n_correct / len(counted), *wilson(n_correct, len(counted))], strict=True)
    if "logprob" in counted:
        figures["perplexity"] = float(exp(-counted.logprob.mean())) if len(counted) else math.nan
    return figures


def choice_lines(summary: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    counted = f"{summary['n_questions']:,}"
    if settings["shots"]:
        fewest = f"{settings['fewest_shots']:,} to " if settings["fewest_shots"] < settings["shots"] else ""
        counted += f", each after {fewest}{plural(settings['shots'], 'example')}"
    if summary["n_ties"]:
        counted += f"; {summary['n_ties']:,} tied"
    if summary["n_unscored"]:
        counted += f"; {summary['n_unscored']:,} left out for want of an answer or a score"
    lines = [model_line(settings), ("questions", counted + on_copies(summary))]
    for ending, label in _ENDINGS.items():
        if summary.get(name := f"accuracy{ending}") is not None:
            lines.append((label, with_interval(summary[name], summary[f"{name}_low"], summary[f"{name}_high"])))
    if summary["chance"] is not None:
        lines.append(("chance", f"{summary['chance']:.1%}"))
    if "perplexity" in summary:
        lines.append(("perplexity", f"{number(summary['perplexity'])} a last word"))
    return lines + input_lines(settings)


_MOST_TIED = 5  # of the likeliest tokens, among which a last word's ties are counted


def choose(
    model: ModelLike,
    questions: Texts | Sequence[Sequence[str]],
    *,
    answer: str | Iterable[Any] | None = None,
    answer_is: str | None = None,
    group: str | Iterable[Any] | None = None,
    examples: Texts | None = None,
    shots: int | None = None,
    blank: str | None = None,
    last_word: bool = False,
    question: Names = None,
    first_pass: Names = None,
    weight: float = 1.0,
    pmi: bool = True,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    markers: bool | None = None,
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Choices:
    """Score each question's choices by the rules of lm-evaluation-harness, and take the likeliest.

    Args:
        questions: What `logprobe.read` returns, with the choices in a column of lists or in a column each. A column
            such as `question` is their context, unless another is named. Or a list of choices for each question.
        answer: A column with the right choice, or an answer for each question: an index, a letter or the text.
        answer_is: Needed only if that is ambiguous: "index" (from 0), "number" (from 1), "letter", "text", "column"
            (its name) or "flag" (true in the right choice's row).
        group: A label for each question, or the names of columns: accuracy for each group.
        examples: Questions that were read alike, and are shown with their answers before every question but
            themselves.
        shots: How many of those, from the first, as far as they fit the window. By default all.
        blank: The mark in the context where a choice goes, if it is not "_". The rest of the sentence is scored.
        last_word: There are no choices: a text's last word is right if each of its tokens is the likeliest.
        question: For a row for each choice, as in an n-best list: the columns that tell its question.
        first_pass: A column with another system's score for each choice. Higher is better.
        weight: A choice's score is then that plus this times its log-probability.
        pmi: Also score each choice without its context, for `accuracy_pmi`. That takes a second pass.
        context: An instruction that comes before everything, or a context for each question. "" leaves a column out.
        joiner: What goes before a choice. By default a space, unless one is typed there.
        bos: Begin with a start token. By default only if the tokenizer adds one, or there is no context.

    The other options are those of `logprobe.score`.
    """
    options = replace(Options.among(locals()), rank=bool(last_word), top_k=_MOST_TIED * bool(last_word))
    _check(answer, examples, shots, last_word, first_pass, weight, joiner)
    layout = Layout(question, blank, last_word, answer, as_typed)
    asked = questions_in(as_texts(questions, "questions", as_typed), layout, context)
    as_typed = asked.source.roles.as_typed
    keys = group_keys(renumber_rows(asked.frame), group, isinstance(questions, Texts), "question", as_typed)
    right, form = _right(asked, answer, answer_is, last_word)
    earlier = first_pass_scores(asked, first_pass) if first_pass else None
    worked = None
    if examples is not None:
        shown = questions_in(
            as_texts(examples, "examples", as_typed), layout, context if isinstance(context, str) else None
        )
        worked = worked_examples(shown, _right(shown, answer, form, last_word)[0], shots, joiner)
    backend = as_backend(model)
    contexts, n_shown = contexts_of(asked, worked, backend, window)
    texts = [
        after_joiner(context, text, joiner) if own or asked.instruction else text
        for context, own, text in zip(contexts, asked.contexts, asked.texts, strict=True)
    ]

    if as_typed:
        options = replace(options, markers=bool(markers))
    check_markers(backend.vocabulary, Documents(texts, contexts, {}), backend.name, options.markers)
    scored, settings = scored_after(backend, contexts, texts, options, progress)
    settings |= input_settings(asked.source) | {"first_text": first_text(contexts[0], texts[0])}
    settings |= {"joiner": " " if joiner is None else joiner, "answer_is": form}
    settings |= {"shots": max(n_shown, default=0), "fewest_shots": min(n_shown, default=0)}
    settings |= {"blank": blank, "last_word": last_word}
    if last_word:
        return last_words(asked, scored, keys, settings)
    criteria = pd.DataFrame({"logprob": scored.logprob})
    if earlier is not None:
        criteria["score"] = earlier + weight * scored.logprob
        criteria["first_pass"] = earlier
        settings |= {"weight": weight}
    elif not asked.varies_context:
        criteria["norm"] = scored.logprob / np.array(list(map(len, asked.texts)))
        if pmi and any(contexts):
            alone, _ = scored_after(backend, [""] * len(texts), texts, options, progress, quiet=True)
            criteria["pmi"] = scored.logprob - alone.logprob
    return among_choices(asked, scored, criteria, None if answer is None else right, keys, settings)


def _right(questions: Questions, answer: Any, answer_is: str | None, last_word: bool) -> tuple[Bools, str | None]:
    if answer is None:
        return np.full(len(questions.question), last_word), None
    return right_choices(questions, answer, answer_is)


def _check(
    answer: Any, examples: Any, shots: int | None, last_word: bool, first_pass: Names, weight: float, joiner: Any
) -> None:
    if shots and examples is None:
        raise LogprobeError("shots is for worked examples. Give a table of them with examples=.")
    if examples is not None and not (isinstance(answer, str) or last_word):
        raise LogprobeError("Examples are shown with their answers. Name the column of those with answer=.")
    if last_word and (answer is not None or first_pass):
        raise LogprobeError("With last_word=True the text holds its answer. Leave out answer= and first_pass.")
    if not (isinstance(weight, Real) and math.isfinite(weight)):
        raise LogprobeError(f"weight must be a finite number, not {weight!r}.")
    if weight != 1 and not first_pass:
        raise LogprobeError("weight is for adding to another system's scores. Name their column with first_pass.")
    if joiner is not None and not isinstance(joiner, str):
        raise LogprobeError(f"joiner must be a string, not {joiner!r}.")
