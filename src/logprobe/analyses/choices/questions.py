"""The user's table as questions, each with its choices, and what the model reads for each choice."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, changes, ranges
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.options import one_of
from logprobe.core.wording import plural
from logprobe.inputs.arrangement import Arrangement, Texts, arrange_for, arrangement_of, keeps_whitespace
from logprobe.inputs.cells import column_numbers
from logprobe.inputs.checks import check_file_names
from logprobe.inputs.columns import Use, template_columns
from logprobe.inputs.documents import as_strings
from logprobe.inputs.joining import BLANK, before_blank, separator, with_inner_blanks
from logprobe.inputs.read import read
from logprobe.io.columns import Names, as_names, find_column, fold_name
from logprobe.io.table import renumber_rows
from logprobe.results.groups import group_numbers


@dataclass(frozen=True)
class Layout:
    """The options of `choose` that say what is a question and what a choice."""

    question: Names = None
    blank: str | None = None
    last_word: bool = False
    key: Any = None  # the column of the right answers, as the user named it
    as_typed: bool = False


@dataclass(frozen=True)
class Questions:
    """All but `source` and `frame` have an entry for each choice. A question's choices follow one another."""

    source: Arrangement
    frame: pd.DataFrame  # the user's columns, with a row for each question
    question: Ints
    number: Ints  # among its question's, as the user counts them from 0
    row: Ints  # of the source's table
    choices: list[str]  # what tells it from the others
    contexts: list[str]
    texts: list[str]  # what is scored
    varies_context: bool = False
    instruction: str = ""  # which comes before every question

    @property
    def bounds(self) -> Ints:
        return bounds_of(np.bincount(self.question, minlength=len(self.frame)))

    def place(self, question: int) -> str:
        return str(self.source.table.place(self.row[np.searchsorted(self.question, question)]))


def as_texts(given: Any, name: str, as_typed: bool) -> Texts:
    if isinstance(given, Texts):
        return given
    if isinstance(given, list | tuple) and given and all(isinstance(each, str) for each in given):
        return read(pd.DataFrame({"choices": [list(given)]}), column="choices", as_typed=as_typed)
    if isinstance(given, list | tuple) and given and all(isinstance(each, list | tuple) for each in given):
        return read(pd.DataFrame({"choices": list(map(list, given))}), column="choices", as_typed=as_typed)
    raise LogprobeError(f"{name} must be what logprobe.read returns, or a list of choices for each question.")


def questions_in(texts: Texts, layout: Layout, context: Any = None) -> Questions:
    """`context` is an instruction, or has one for each question."""
    table = arrangement_of(texts).table
    key = find_column(table.frame.columns, layout.key, table.name) if isinstance(layout.key, str) else None
    use: Use = "texts" if layout.last_word else "choices"
    source, context = arrange_for(arrangement_of(texts), use, context, layout.as_typed, key)
    roles = source.roles
    if key is not None and key in (*roles.context_column, *template_columns(table, roles).values(), *roles.column):
        raise LogprobeError(f"{key!r} holds the right answers, so the model must not see it. Read without that column.")
    instruction = context if isinstance(context, str) else ""
    if not roles.as_typed:
        check_file_names([instruction], "The context")
    source.roles.check_whole("A choice")
    if source.conversations is not None or source.ids is not None:
        raise LogprobeError("choose takes strings. For conversations or token ids, use logprobe pairs or score.")
    question, frame = _numbered(source, layout)
    order = np.argsort(question, kind="stable")
    strings = source.strings
    if not keeps_whitespace(source.table, source.roles):
        strings = [string.strip() for string in strings]
    columns = list(source.contexts)
    has_blank = before_blank(instruction) is not None or with_inner_blanks([instruction])
    if has_blank and not columns:  # then it is no instruction, but the question itself
        context = [instruction] * len(frame)
        instruction = ""
    if context is not None and not isinstance(context, str):
        if len(given := as_strings(context, "context")) != len(frame):
            raise LogprobeError(
                f"There are {plural(len(frame), 'question')} but {len(given):,} contexts. Give one each."
            )
        columns.insert(0, [given[number] for number in question])
    contexts = [joined(*(column[i] for column in columns)) for i in order]
    strings = [strings[i] for i in order]
    number = ranges(0, np.bincount(question))
    questions = Questions(source, frame, question[order], number, source.row[order], strings, contexts, strings)
    questions = replace(questions, instruction=instruction)
    if layout.last_word:
        return _at_last_word(questions)
    if _share_text(questions):
        return replace(questions, choices=contexts, varies_context=True)
    questions = _without_empty(questions)
    if layout.blank is not None:
        return _in_blank(questions, layout.blank)
    if roles.as_typed:
        return questions
    if with_inner_blanks(questions.contexts):
        return _in_blank(questions, None)
    befores = map(before_blank, questions.contexts)
    return replace(questions, contexts=[before or own for before, own in zip(befores, questions.contexts, strict=True)])


def joined(*pieces: str) -> str:
    whole = ""
    for piece in pieces:
        whole += separator(whole, piece, None) + piece
    return whole


def first_pass_scores(questions: Questions, columns: Names) -> Floats:
    """From a column of numbers or of lists of them, or from a column for each choice."""
    table = questions.source.table
    names = [find_column(table.frame.columns, name, table.name) for name in as_names(columns)]
    cells = table.frame[names[0]].to_numpy()[questions.row]
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells[:20]):
        picked = [np.ravel(cell)[i : i + 1].tolist() or [None] for cell, i in zip(cells, questions.number, strict=True)]
        scores = pd.to_numeric(pd.Series(np.ravel(picked)), errors="coerce").to_numpy(float)
    elif len(names) == len(questions.source.roles.column) and questions.source.lists is None:
        numbers = np.column_stack([column_numbers(table, name) for name in names])
        scores = numbers[questions.row, questions.number if len(names) > 1 else 0]
    else:
        raise LogprobeError("first_pass must give each choice its score: name a column of lists, or one for each.")
    for choice in np.flatnonzero(np.isnan(scores))[:1]:
        raise LogprobeError(f"{table.place(questions.row[choice])}: a choice has no first-pass score. Give it one.")
    return scores


def _numbered(source: Arrangement, layout: Layout) -> tuple[Ints, pd.DataFrame]:
    """Each text's question, and the table of questions."""
    table = source.table
    has_choices = source.lists is not None or len(source.roles.column) > 1
    if has_choices and (layout.question or layout.last_word):
        raise LogprobeError("question= and last_word=True are for one text in each row. Leave them out for choices.")
    if source.lists is not None:
        return source.lists.row, source.lists.table.frame
    if has_choices or layout.last_word:
        return source.row, table.frame
    if not layout.question:
        raise LogprobeError(
            "Each row has one text, so there is nothing to choose among. Name a column of lists, or a column for each "
            "choice; or the column that tells a row's question with question=; or use last_word=True."
        )
    frame = renumber_rows(table.frame)
    keys = [find_column(frame.columns, name, table.name) for name in as_names(layout.question)]
    question, _ = group_numbers(frame[keys].map(lambda cell: cell.strip() if isinstance(cell, str) else cell))
    is_common = frame.astype(str).groupby(question).nunique(dropna=False).max() <= 1
    kept = [name for name in frame if name in keys or (is_common[name] and name not in source.roles.column)]
    return question, frame[kept].iloc[np.unique(question, return_index=True)[1]].reset_index(drop=True)


def _share_text(questions: Questions) -> bool:
    """Whether the choices are contexts, as Winogrande's often are."""
    later = np.flatnonzero(~changes(questions.question))
    texts = questions.texts
    contexts = questions.contexts
    return all(texts[i] == texts[i - 1] for i in later) and any(contexts[i] != contexts[i - 1] for i in later)


def _without_empty(questions: Questions) -> Questions:
    """Where choices are in columns, an empty cell means that a question has fewer."""
    is_filled = np.array([bool(choice.strip()) for choice in questions.choices], bool)
    if is_filled.all():
        return questions
    if len(questions.source.roles.column) == 1:
        first = questions.place(questions.question[is_filled.argmin()])
        warn(f"{first}: an empty choice has no probability, so {(~is_filled).sum():,} such are left out.")
    kept = np.flatnonzero(is_filled)
    arrays: dict[str, Any] = {name: getattr(questions, name)[kept] for name in ("question", "number", "row")}
    lists: dict[str, Any] = {
        name: [getattr(questions, name)[i] for i in kept] for name in ("choices", "contexts", "texts")
    }
    return replace(questions, **arrays, **lists)


def _in_blank(questions: Questions, blank: str | None) -> Questions:
    """The choice becomes part of the context, and the rest of the sentence is scored. By default a blank is "_"."""
    if blank is not None and not (isinstance(blank, str) and blank.strip()):
        raise LogprobeError(f"blank must be the mark that stands for a choice, such as '_', not {blank!r}.")
    contexts = []
    texts = []
    for question, sentence, choice in zip(questions.question, questions.contexts, questions.choices, strict=True):
        before, *after = BLANK.split(sentence) if blank is None else sentence.split(blank)
        if len(after) != 1:
            raise LogprobeError(
                f"{questions.place(question)}: the context needs one {blank or '_'!r}, where the choices go. "
                "Correct it. To score the choices after the whole context, leave out blank= and give as_typed=True."
            )
        rest = after[0].strip()
        contexts.append(before + choice if rest else before)
        texts.append(rest or choice)
    return replace(questions, contexts=contexts, texts=texts, varies_context=True)


def _at_last_word(questions: Questions) -> Questions:
    """What follows the last space, as the published figures for LAMBADA take it."""
    parts = [text.rstrip().rpartition(" ") for text in questions.texts]
    contexts = [joined(context, before) for context, (before, _, _) in zip(questions.contexts, parts, strict=True)]
    words = [word for _, _, word in parts]
    return replace(questions, contexts=contexts, texts=words, choices=words)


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
    numbers = {fold_name(name): number for number, name in enumerate(questions.source.roles.column)}
    return (len(numbers) > 1) & (np.array([numbers.get(fold_name(each), -1) for each in answers]) == questions.number)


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
