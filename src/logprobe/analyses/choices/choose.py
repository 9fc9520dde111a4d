"""`logprobe.choose`: multiple choice, reranking, and a passage's last word."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.accuracy import TIE, Accuracies, format_accuracy, null_if_unscored, summarize_groups
from logprobe.analyses.choices.prompts import build_contexts, prepend_joiner, score_choices
from logprobe.analyses.choices.questions import Questions, find_right_choices, first_pass_scores, read_questions
from logprobe.analyses.options import AnswerForm, ChoiceOptions
from logprobe.core.arrays import Bools, Floats, Ints, changes, numbered
from logprobe.core.options import whole_number
from logprobe.core.statistics import exp, wilson
from logprobe.core.wording import number, plural
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.inputs.arrangement import Texts
from logprobe.inputs.documents import Documents, input_settings
from logprobe.inputs.tokens.tokenizing import check_markers
from logprobe.io.columns import Names
from logprobe.io.table import renumber_rows
from logprobe.results.base import Lines
from logprobe.results.groups import group_keys
from logprobe.results.lines import first_text, input_lines, model_line
from logprobe.results.rows import attach_columns
from logprobe.results.settings import ScoringOptions

_MOST_TIED = 5  # of the likeliest tokens, among which a last word's ties are counted
# Each way of choosing has a suffix for its columns and figures, and a label in the summary.
_WAYS = {"": "accuracy", "_norm": "by character", "_pmi": "by PMI", "_first_pass": "first pass alone"}


class Choices(Accuracies):
    """The result of `logprobe.choose`. Its plot has each group's accuracy and interval.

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
    """

    choices: pd.DataFrame
    _items, _interval = "questions", "accuracy"

    def lines(self) -> Lines:
        summary, settings = self.summary, self.settings
        counts = f"{summary['n_questions']:,}"
        if settings["shots"]:
            fewest = f"{settings['fewest_shots']:,} to " if settings["fewest_shots"] < settings["shots"] else ""
            counts += f", each after {fewest}{plural(settings['shots'], 'example')}"
        if summary["n_ties"]:
            counts += f"; {summary['n_ties']:,} tied"
        if summary["n_unscored"]:
            counts += f"; {summary['n_unscored']:,} left out for want of an answer or a score"
        lines = [*self._group_lines(), model_line(settings), ("questions", counts + self._copies_note())]
        for suffix, label in _WAYS.items():
            if summary.get(name := f"accuracy{suffix}") is not None:
                lines.append((label, format_accuracy(summary[name], summary[f"{name}_low"], summary[f"{name}_high"])))
        if summary["chance"] is not None:
            lines.append(("chance", f"{summary['chance']:.1%}"))
        if "perplexity" in summary:
            lines.append(("perplexity", f"{number(summary['perplexity'])} a last word"))
        return lines + input_lines(settings)


def choose(
    model: ModelLike,
    questions: Texts | Sequence[Sequence[str]],
    *,
    answer: str | Iterable[Any] | None = None,
    answer_is: AnswerForm | None = None,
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
    options = ChoiceOptions(
        answer=answer,
        answer_is=answer_is,
        group=group,
        examples=examples,
        shots=shots,
        blank=blank,
        last_word=last_word,
        pmi=pmi,
        question=question,
        first_pass=first_pass,
        weight=weight,
        context=context,
        joiner=joiner,
    )
    asked = read_questions(questions, "questions", options, context, as_typed)
    as_typed = asked.source.roles.as_typed
    scoring = ScoringOptions(
        window=window,
        markers=bool(markers) if as_typed else markers,
        bos=bos,
        eos=eos,
        temperature=temperature,
        rank=options.last_word,
        top_k=_MOST_TIED if last_word else 0,
    )
    keys = group_keys(renumber_rows(asked.frame), group, isinstance(questions, Texts), "question", as_typed)
    right, form = (None, None) if answer is None else find_right_choices(asked, answer, answer_is)
    first_scores = first_pass_scores(asked, first_pass) if first_pass else None
    shown = None
    if examples is not None:
        shown = read_questions(examples, "examples", options, context if isinstance(context, str) else None, as_typed)
        is_right = np.ones(len(shown.texts), bool) if last_word else find_right_choices(shown, answer, form)[0]
        shown = shown.take(np.flatnonzero(is_right)[changes(shown.question[is_right])])
        whole_number("shots", options.shots or 0, 0, len(shown.texts), " (the examples that have an answer)")

    backend = as_backend(model)
    contexts, n_shown = build_contexts(asked, shown, options, backend, window)
    texts = [
        prepend_joiner(whole, text, joiner) if own or asked.instruction else text
        for whole, own, text in zip(contexts, asked.contexts, asked.texts, strict=True)
    ]
    check_markers(backend.vocabulary, Documents(texts, contexts), backend.name, scoring.markers)
    scored, settings = score_choices(backend, contexts, texts, scoring, progress)
    settings |= input_settings(asked.source) | {"first_text": first_text(contexts[0], texts[0])}
    settings |= {"joiner": " " if joiner is None else joiner, "answer_is": form, "blank": blank, "last_word": last_word}
    settings |= {"shots": max(n_shown, default=0), "fewest_shots": min(n_shown, default=0)}

    criteria = pd.DataFrame({"logprob": scored.logprob})
    if first_scores is not None:
        criteria["score"] = first_scores + weight * scored.logprob
        criteria["first_pass"] = first_scores
        settings["weight"] = weight
    elif not (asked.varies_context or last_word):
        criteria["norm"] = scored.logprob / np.array(list(map(len, asked.texts)))
        if pmi and any(contexts):
            alone, _ = score_choices(backend, [""] * len(texts), texts, scoring, progress, quiet=True)
            criteria["pmi"] = scored.logprob - alone.logprob
    if last_word:
        outcomes, choices = _judge_last_words(asked, scored), None
    else:
        outcomes, choices = _judge_choices(asked, scored, criteria, right)
    summary, groups = summarize_groups(
        outcomes.assign(item=_number_items(asked, right, first_scores)), keys, _summarize
    )
    table = attach_columns(asked.frame, dict(outcomes.filter(regex="^(?!credit_|chance)").items()))
    tables = {"table": table, "choices": table if choices is None else choices, "groups": groups}
    return Choices(tables, summary, settings)


def _number_items(asked: Questions, right: Bools | None, first_pass: Floats | None) -> Ints:
    """Return a number for each question, which its copies share: those that agree in all of this, for every choice."""
    given = [each for each in (right, first_pass) if each is not None]
    choices = list(zip(asked.contexts, asked.texts, *given, strict=True))
    return numbered(tuple(choices[first:stop]) for first, stop in pairwise(asked.bounds))


def _judge_last_words(asked: Questions, scored: pd.DataFrame) -> pd.DataFrame:
    credit = scored.credit.mask(scored.logprob.isna() | (scored.n_unknown > 0))
    outcomes = pd.DataFrame({"word": asked.texts, "n_tokens": scored.n_tokens, "logprob": scored.logprob})
    outcomes["correct"] = null_if_unscored(credit == 1, credit)
    outcomes["tie"] = null_if_unscored((credit > 0) & (credit < 1), credit)
    return outcomes.assign(credit=credit)


def _judge_choices(
    asked: Questions, scored: pd.DataFrame, criteria: pd.DataFrame, right: Bools | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Choose by each column of `criteria`, and return each question's outcome and the table of choices.

    A tie of k choices that includes the right one counts 1/k.
    """
    is_judged = scored.logprob.notna().groupby(asked.question).transform("all")
    is_judged &= scored.n_unknown.groupby(asked.question).transform("nunique") == 1  # which make a choice too likely
    question = asked.question[is_judged]
    main = criteria["score" if "score" in criteria else "logprob"].where(is_judged)
    outcomes = pd.DataFrame({"n_choices": np.diff(asked.bounds)})
    credits = {}
    for suffix in _WAYS:
        if suffix and suffix[1:] not in criteria:
            continue
        values = (criteria[suffix[1:]] if suffix else main)[is_judged].fillna(-np.inf)
        best = values.groupby(question).idxmax()
        rounding = TIE / 100 if suffix in ("_norm", "_first_pass") else TIE
        is_top = values >= values.groupby(question).transform("max") - rounding
        outcomes[f"chosen{suffix}"] = pd.Series(asked.number[best], best.index, "Int64")
        if not suffix:
            outcomes["chosen_text"] = pd.Series([asked.choices[i] for i in best], best.index, "str")
            outcomes["tie"] = (is_top.groupby(question).sum() > 1).astype("boolean")
        if right is not None:
            credit = pd.Series(right[is_judged][is_top]).groupby(question[is_top]).mean()
            credits[f"credit{suffix}"] = credit = credit.reindex(outcomes.index).where(asked.has_any(right))
            outcomes[f"correct{suffix}"] = null_if_unscored(credit == 1, credit)
    if right is not None:
        credits["chance"] = pd.Series(right).groupby(asked.question).mean()
    return outcomes.assign(**credits), _choice_table(asked, scored.n_tokens, criteria, main, right)


def _choice_table(
    asked: Questions, n_tokens: pd.Series, criteria: pd.DataFrame, main: pd.Series, right: Bools | None
) -> pd.DataFrame:
    """Return each choice's scores after the user's row for it, or else after the row of its question."""
    question = asked.question
    ours: dict[Any, Any] = {"question_id": question, "choice": asked.number, "choice_text": asked.choices}
    ours["n_tokens"] = n_tokens
    ours |= criteria.rename(columns={"norm": "logprob_per_character"}).items()
    ours["rank"] = main.groupby(question).rank(method="first", ascending=False).astype("Int64")
    weights = np.exp(main - main.groupby(question).transform("max"))
    ours["share"] = weights / weights.groupby(question).transform("sum")
    if right is not None:
        ours["is_answer"] = right
    source = asked.source
    if source.lists is None and len(source.roles.column) == 1:
        return attach_columns(source.table.frame.iloc[asked.row], ours)
    frame = renumber_rows(asked.frame).drop(columns=source.roles.column)
    return attach_columns(frame.iloc[question], ours).reset_index(drop=True)


def _summarize(outcomes: pd.DataFrame) -> dict[str, Any]:
    counted = outcomes.dropna(subset="correct" if "correct" in outcomes else "chosen")
    n = len(counted)
    summary: dict[str, Any] = {"n_questions": n, "n_unscored": len(outcomes) - n, "n_ties": int(counted.tie.sum())}
    summary["chance"] = float(counted.chance.mean()) if "chance" in counted and n else None
    for suffix in _WAYS if "chosen_first_pass" in outcomes else ("", "_norm", "_pmi"):
        names = [f"accuracy{suffix}{end}" for end in ("", "_low", "_high")]
        summary |= dict.fromkeys(names)
        if f"credit{suffix}" in counted and n:
            n_correct = float(counted[f"credit{suffix}"].sum())
            summary |= zip(names, [n_correct / n, *wilson(n_correct, n)], strict=True)
    if "logprob" in counted:
        summary["perplexity"] = float(exp(-counted.logprob.mean())) if n else math.nan
    return summary
