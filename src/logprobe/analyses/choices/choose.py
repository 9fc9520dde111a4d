"""`logprobe.choose`: multiple choice, reranking, and a passage's last word."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.answers import right_choices
from logprobe.analyses.choices.chosen import Choices, among_choices, last_words
from logprobe.analyses.choices.prompts import after_joiner, contexts_of, scored_after, worked_examples
from logprobe.analyses.choices.questions import Layout, Questions, as_texts, first_pass_scores, questions_in
from logprobe.core.arrays import Bools
from logprobe.core.errors import LogprobeError
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.inputs.passages import Passages, about_input
from logprobe.inputs.texts import Texts
from logprobe.inputs.tokens.passages import check_markers
from logprobe.io.columns import Names
from logprobe.io.table import renumbered
from logprobe.results.groups import group_keys
from logprobe.results.lines import first_text
from logprobe.scoring.options import Options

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
    keys = group_keys(renumbered(asked.frame), group, isinstance(questions, Texts), "question", as_typed)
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
    check_markers(backend.vocabulary, Passages(texts, contexts, {}), backend.name, options.markers)
    scored, settings = scored_after(backend, contexts, texts, options, progress)
    settings |= about_input(asked.source) | {"first_text": first_text(contexts[0], texts[0])}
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
