"""Which choice is the right one, from answers as people write them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.questions import Questions
from logprobe.core.arrays import Bools
from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of
from logprobe.io.columns import find_column, folded

FORMS = {
    "index": "an index from 0",
    "number": "a number from 1",
    "letter": "a letter",
    "text": "the choice's text",
    "column": "the name of the choice's column",
    "flag": "true or 1 in the choice's row",
}
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_TRUE = ("true", "yes", "1")


def right_choices(questions: Questions, answer: Any, answer_is: str | None) -> tuple[Bools, str]:
    """For each choice, whether it is right; and how the answers are written. A question may have no answer."""
    answers = _answers(questions, answer)
    asked = np.bincount(questions.question, answers != "", len(questions.frame)) > 0
    forms = list(FORMS) if answer_is is None else [str(one_of("answer_is", answer_is, tuple(FORMS)))]
    if answer_is is None and pd.Series(answers).groupby(questions.question).nunique().max() > 1:
        forms = ["flag"]
    elif answer_is is None:
        forms.remove("flag")
    right = {form: _READERS[form](questions, answers) for form in forms}
    unmatched = {form: asked & (np.bincount(questions.question, own, len(asked)) == 0) for form, own in right.items()}
    fitting = [form for form in forms if form == "flag" or not unmatched[form].any()]
    if not fitting:
        nearest = min(forms, key=lambda form: unmatched[form].sum())
        question = int(unmatched[nearest].argmax())
        typed = answers[np.searchsorted(questions.question, question)]
        raise LogprobeError(
            f"{questions.place(question)}: the answer {typed!r:.60} names none of the choices, read as "
            f"{FORMS[nearest]}. Correct it, or leave the cell empty."
        )
    form, *others = fitting
    rivals = [other for other in others if (right[other] != right[form]).any()]
    if rivals == ["number"]:
        raise LogprobeError(
            "No answer is 0 and none names a last choice, so they could count from 0 or from 1. Say which, with "
            "answer_is=index (from 0) or answer_is=number (from 1)."
        )
    if rivals:
        raise LogprobeError(
            f"Each answer could be {FORMS[form]} or {FORMS[rivals[-1]]}. Say which, with answer_is={form} or "
            f"answer_is={rivals[-1]}."
        )
    return right[form], form


def _answers(questions: Questions, answer: Any) -> np.ndarray:
    """As a string for each choice."""
    table = questions.source.table
    if isinstance(answer, str):
        cells = table.frame[find_column(table.frame.columns, answer, table.name)].iloc[questions.row].tolist()
    elif len(given := np.atleast_1d(np.array(answer, object)).tolist()) == len(questions.frame):
        cells = [given[number] for number in questions.question]
    else:
        raise LogprobeError("answer must be the name of a column, or a list with an answer for each question.")
    if any(isinstance(cell, list | dict | np.ndarray) for cell in cells):
        raise LogprobeError("An answer is one index, letter or text, and not a list. Name a column of those.")
    return np.array(list(map(_typed, cells)), object)


def _typed(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


def _as_letter(questions: Questions, answers: np.ndarray) -> Bools:
    numbers = [ord(found[1].upper()) - ord("A") if (found := _LETTER.fullmatch(each)) else -1 for each in answers]
    return np.array(numbers) == questions.number


def _as_text(questions: Questions, answers: np.ndarray) -> Bools:
    """Case counts only where it tells two choices apart."""
    choices = np.array(list(map(_typed, questions.choices)), object)
    exact = choices == answers
    loose = np.array(
        [choice.casefold() == each.casefold() for choice, each in zip(choices, answers, strict=True)], bool
    )
    has_exact = np.bincount(questions.question, exact) > 0
    return np.where(has_exact[questions.question], exact, loose)


def _as_column(questions: Questions, answers: np.ndarray) -> Bools:
    numbers = {folded(name): number for number, name in enumerate(questions.source.roles.column)}
    return (len(numbers) > 1) & (np.array([numbers.get(folded(each), -1) for each in answers]) == questions.number)


def _as_flag(questions: Questions, answers: np.ndarray) -> Bools:
    flags = pd.Series(answers, dtype="str").str.lower()
    for choice in np.flatnonzero(~flags.isin([*_TRUE, "false", "no", "0", ""]))[:1]:
        raise LogprobeError(
            f"{questions.source.table.place(questions.row[choice])}: the answer is {answers[choice]!r:.60}. Give all "
            "rows of a question the same answer, or mark the right ones with true or 1."
        )
    return flags.isin(_TRUE).to_numpy()


_READERS: dict[str, Callable[[Questions, np.ndarray], Bools]] = {
    "index": lambda questions, answers: answers == questions.number.astype(str),
    "number": lambda questions, answers: answers == (questions.number + 1).astype(str),
    "letter": _as_letter,
    "text": _as_text,
    "column": _as_column,
    "flag": _as_flag,
}
