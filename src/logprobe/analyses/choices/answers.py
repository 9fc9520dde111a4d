"""Which of a question's choices are right, in whichever form and column the answers are written."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.questions import Questions
from logprobe.analyses.options import AnswerForm
from logprobe.core.arrays import Bools
from logprobe.core.errors import LogprobeError
from logprobe.inputs import names
from logprobe.inputs.choices import is_flag, is_list
from logprobe.inputs.columns import scored_columns
from logprobe.io.columns import find_column, fold_name, listed

_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_TRUE, _FALSE = ("true", "yes", "1"), ("false", "no", "0", "")


def find_answers(questions: Questions, answer: Any, form: AnswerForm | None) -> tuple[Bools | None, dict[str, Any]]:
    """Tell for each choice whether it is right, or return None if there are no answers. Also return the settings.

    Without an `answer`, the answers are where a benchmark has them, or in the column that plainly holds them, or in
    the choices' own marks.
    """
    if answer is None:
        answer = _find_key(questions)
    elif isinstance(answer, str) and not answer:
        return None, {"answer": None, "answer_is": None}
    if answer is None:
        return questions.marked, {"answer": None, "answer_is": None if questions.marked is None else "flag"}
    if (benchmark := questions.benchmark) and isinstance(answer, str) and answer == benchmark.answer:
        form = form or benchmark.answer_is
    right, form = _find_right_choices(questions, _cells(questions, answer), form)
    return right, {"answer": answer if isinstance(answer, str) else None, "answer_is": form}


def _find_key(questions: Questions) -> str | None:
    """Return the column that is called as answers are, and in which most cells name a choice."""
    table, roles = questions.source.table, questions.source.roles
    if (benchmark := questions.benchmark) and (benchmark.answer is None or benchmark.answer in table.frame):
        return benchmark.answer
    found = []
    for name in names.called(names.KEY, table.frame.columns.drop(scored_columns(table, roles))):
        cells = _cells(questions, name)
        if any(isinstance(cell, dict) for cell in cells):
            continue
        answers = _as_strings(cells)[0]
        n_named = max(questions.has_any(match(questions, answers)).sum() for _, match in _FORMS.values())
        are_flags = _are_flags(questions, cells) and set(pd.Series(answers).str.lower()) <= {*_TRUE, *_FALSE}
        if are_flags or 2 * n_named > questions.has_any(answers != "").sum():
            found.append(name)
    if len(found) > 1:
        wording = 'The answers could be in any of {columns}. Name their column with answer=, or give answer="".'
        raise LogprobeError(wording, kind="unclear column", option="answer", columns=listed(found))
    return next(iter(found), None)


def _cells(questions: Questions, answer: Any) -> list[Any]:
    """Return for each choice the answer in its row."""
    table = questions.source.table
    if isinstance(answer, str):
        return list(table.frame[find_column(table.frame.columns, answer, table.name)].iloc[questions.row])
    given = list(answer) if np.iterable(answer) else [answer]
    if len(given) != len(questions.frame):
        wording = "answer must be the name of a column, or a list with an answer for each question."
        raise LogprobeError(wording, kind="bad value", option="answer")
    given = [each.tolist() if hasattr(each, "tolist") else each for each in given]
    return [given[number] for number in questions.question]


def _find_right_choices(questions: Questions, cells: list[Any], form: AnswerForm | None) -> tuple[Bools, AnswerForm]:
    """Tell for each choice whether it is right, and in which form the answers are written.

    Unless the form is given, it is the one in which every answer names a choice. A question may have no answer, or a
    list of several.
    """
    if any(isinstance(cell, dict) for cell in cells):
        wording = "An answer is an index, a letter or a text, and no object. Name a field inside, as in answer.text."
        raise LogprobeError(wording, kind="bad answer", option="answer")
    if form == "flag" or (form is None and _are_flags(questions, cells)):
        return _match_flag(questions, cells), "flag"
    layers = _as_strings(cells)
    right, unmatched = {}, {}
    for name in [form] if form else _FORMS:
        matches = [_FORMS[name][1](questions, answers) & (answers != "") for answers in layers]
        right[name] = np.any(matches, axis=0)
        unmatched[name] = (layers != "") & ~np.array([questions.has_any(each)[questions.question] for each in matches])
    form = min(right, key=lambda name: unmatched[name].sum())
    for choice, layer in np.argwhere(unmatched[form].T)[:1]:
        raise LogprobeError(
            "{place}: the answer {typed!r:.60} names none of the choices, read as {form}. "
            'Correct it, or leave the cell empty. To use no answers, give answer="".',
            kind="bad answer",
            place=questions.place(choice),
            typed=layers[layer, choice],
            form=_FORMS[form][0],
        )
    rivals = [name for name in right if not unmatched[name].any() and (right[name] != right[form]).any()]
    if rivals and form != "label":  # the choices' own labels settle it
        wording = (
            "No answer is 0 and none names a last choice, so they could count from 0 or from 1. Say which, with "
            "answer_is=index (from 0) or answer_is=number (from 1)."
            if rivals == ["number"]
            else f"Each answer could be {_FORMS[form][0]} or {_FORMS[rivals[-1]][0]}. Say which, with "
            f"answer_is={form} or answer_is={rivals[-1]}."
        )
        raise LogprobeError(wording, kind="ambiguous answers", option="answer_is")
    return right[form], form


def _as_strings(cells: list[Any]) -> np.ndarray:
    """Return the answers as strings [answers, choices]: each cell's first, then any second, and so on."""
    lists = [list(cell) if is_list(cell) else [cell] for cell in cells]
    layers = np.full((max([1, *map(len, lists)]), len(lists)), "", object)
    for choice, answers in enumerate(lists):
        layers[: len(answers), choice] = list(map(_normalize, answers))
    return layers


def _normalize(cell: Any) -> str:
    """Return a cell as a trimmed string, with 2 for the 2.0 of a column that has gaps."""
    return "" if pd.isna(cell) is True else re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


def _are_flags(questions: Questions, cells: list[Any]) -> bool:
    """Tell whether each choice has a value of its own: in its own row, or in a list of truth values."""
    if lists := [cell for cell in cells if is_list(cell) and len(cell)]:
        return all(len(cell) > 1 and all(map(is_flag, cell)) for cell in lists)
    return bool(pd.Series(_as_strings(cells)[0]).groupby(questions.question).nunique().max() > 1)


def _match_flag(questions: Questions, cells: list[Any]) -> Bools:
    last = pd.Series(questions.number).groupby(questions.question).transform("max")
    answers = []
    for i, (cell, number) in enumerate(zip(cells, questions.number, strict=True)):
        if is_list(cell) and len(cell):
            if len(cell) <= last[i] or any(cell[last[i] + 1 :]):  # empty choices at the end may have flags, but false
                wording = "{place}: there are {count:flag}, which is not one for each choice. Correct them."
                raise LogprobeError(wording, kind="bad answer", place=questions.place(i), count=len(cell))
            cell = cell[number]
        answers.append("" if is_list(cell) else _normalize(cell))
    flags = pd.Series(answers, dtype="str").str.lower()
    for i in np.flatnonzero(~flags.isin(_TRUE + _FALSE))[:1]:
        wording = (
            "{place}: the answer is {typed!r:.60}. "
            "Give all rows of a question the same answer, or mark the right ones with true or 1."
        )
        raise LogprobeError(wording, kind="bad answer", place=questions.place(i), typed=answers[i])
    return flags.isin(_TRUE).to_numpy()


def _match_letter(questions: Questions, answers: np.ndarray) -> Bools:
    numbers = [ord(found[1].upper()) - ord("A") if (found := _LETTER.fullmatch(each)) else -1 for each in answers]
    return np.array(numbers) == questions.number


def _match_strings(questions: Questions, strings: list[str], answers: np.ndarray) -> Bools:
    """Match answers with a string for each choice. Case and underscores count only where they tell two apart."""

    def loosely(each: np.ndarray) -> np.ndarray:
        return np.array([string.casefold().replace("_", " ") for string in each], object)

    own = np.array(list(map(_normalize, strings)), object)
    exact = own == answers
    loose = loosely(own) == loosely(answers)
    return np.where(questions.has_any(exact)[questions.question], exact, loose) & (own != "")


def _match_column(questions: Questions, answers: np.ndarray) -> Bools:
    numbers = {fold_name(name): number for number, name in enumerate(questions.source.roles.column)}
    return (len(numbers) > 1) & (np.array([numbers.get(fold_name(each), -1) for each in answers]) == questions.number)


# The forms in which an answer can name a choice. Each has its description, and a function that flags those choices.
_FORMS: dict[AnswerForm, tuple[str, Callable[[Questions, np.ndarray], Bools]]] = {
    "label": ("the choice's label", lambda questions, answers: _match_strings(questions, questions.labels, answers)),
    "index": ("an index from 0", lambda questions, answers: answers == questions.number.astype(str)),
    "number": ("a number from 1", lambda questions, answers: answers == (questions.number + 1).astype(str)),
    "letter": ("a letter", _match_letter),
    "text": ("the choice's text", lambda questions, answers: _match_strings(questions, questions.choices, answers)),
    "column": ("the name of the choice's column", _match_column),
}
