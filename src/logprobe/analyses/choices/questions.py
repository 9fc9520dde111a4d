"""The user's table as questions: their choices, what the model reads for each, and which of them is right."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.options import AnswerForm, ChoiceOptions, conflict
from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, changes, ranges
from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.inputs.arrangement import Arrangement, Texts, arrange_for, arrangement_of, keeps_whitespace
from logprobe.inputs.checks import check_file_names
from logprobe.inputs.columns import Use, template_columns
from logprobe.inputs.documents import as_strings
from logprobe.inputs.joining import BLANK, before_blank, separator, with_inner_blanks
from logprobe.inputs.read import read
from logprobe.io.columns import Names, as_names, find_column, fold_name
from logprobe.io.numbers import numbers_or_nan, parse_numbers
from logprobe.io.table import renumber_rows
from logprobe.results.groups import group_numbers

_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_TRUE, _FALSE = ("true", "yes", "1"), ("false", "no", "0", "")


@dataclass(frozen=True)
class Questions:
    """Questions with their choices. The arrays and lists have an entry for each choice, question by question."""

    source: Arrangement
    frame: pd.DataFrame  # the user's columns, with a row for each question
    question: Ints
    number: Ints  # among its question's choices, from 0
    row: Ints  # of the source's table
    choices: list[str]  # what tells it from the others
    contexts: list[str]
    texts: list[str]  # what is scored
    instruction: str  # which comes before every question
    varies_context: bool = False  # the choices differ in their contexts, and one text is scored after each

    @property
    def bounds(self) -> Ints:
        return bounds_of(np.bincount(self.question, minlength=len(self.frame)))

    def place(self, choice: Any) -> Place:
        return self.source.table.place(self.row[choice])

    def take(self, kept: Ints) -> "Questions":
        """Return the same questions with only some of the choices."""
        lists: Any = {name: [getattr(self, name)[i] for i in kept] for name in ("choices", "contexts", "texts")}
        return replace(self, question=self.question[kept], number=self.number[kept], row=self.row[kept], **lists)

    def has_any(self, flags: Bools) -> Bools:
        """Tell for each question whether any of its choices is flagged."""
        return np.bincount(self.question, flags, len(self.frame)) > 0


def read_questions(given: Any, name: str, options: ChoiceOptions, context: Any, as_typed: bool) -> Questions:
    """Lay out the argument `name` as questions. `context` is an instruction, or has a context for each question."""
    source, context = _arrange(_as_texts(given, name, as_typed), options, context, as_typed)
    question, frame = _number_questions(source, options)
    instruction = context if isinstance(context, str) else ""
    columns = list(source.contexts)
    if not columns and (before_blank(instruction) is not None or with_inner_blanks([instruction])):
        context, instruction = [instruction] * len(frame), ""  # with a blank, it is the question itself
    if context is not None and not isinstance(context, str):
        if len(own := as_strings(context, "context")) != len(frame):
            wording = "There are {n_questions:question} but {count:,} contexts. Give one each."
            raise LogprobeError(wording, kind="unequal lengths", count=len(own), n_questions=len(frame))
        columns.insert(0, [own[number] for number in question])
    order = np.argsort(question, kind="stable")
    contexts = [join_contexts(*(column[i] for column in columns)) for i in order]
    texts = [source.strings[i] for i in order]
    if not keeps_whitespace(source.table, source.roles):
        texts = [text.strip() for text in texts]
    number = ranges(0, np.bincount(question))
    questions = Questions(
        source, frame, question[order], number, source.row[order], texts, contexts, texts, instruction
    )

    if options.last_word:
        return _split_last_word(questions)
    if _choices_are_contexts(questions):
        return replace(questions, choices=contexts, varies_context=True)
    is_empty = np.array([not text.strip() for text in texts], bool)
    if is_empty.any() and len(source.roles.column) == 1:  # among columns, it only means that a question has fewer
        wording = "{place}: an empty choice has no probability, so {count:,} such are left out."
        warn(wording, kind="empty choices", place=questions.place(is_empty.argmax()), count=int(is_empty.sum()))
    questions = questions.take(np.flatnonzero(~is_empty))
    if options.blank is not None or (not source.roles.as_typed and with_inner_blanks(questions.contexts)):
        return _fill_blank(questions, options.blank)
    if source.roles.as_typed:
        return questions
    return replace(questions, contexts=[before_blank(context) or context for context in questions.contexts])


def join_contexts(*pieces: str) -> str:
    whole = ""
    for piece in pieces:
        whole += separator(whole, piece, None) + piece
    return whole


def _as_texts(given: Any, name: str, as_typed: bool) -> Texts:
    if isinstance(given, Texts):
        return given
    if isinstance(given, list | tuple) and given:
        lists = [given] if all(isinstance(each, str) for each in given) else given
        if all(isinstance(each, list | tuple) for each in lists):
            return read(pd.DataFrame({"choices": list(map(list, lists))}), column="choices", as_typed=as_typed)
    wording = f"{name} must be what logprobe.read returns, or a list of choices for each question."
    raise LogprobeError(wording, kind="bad value", option=name)


def _arrange(texts: Texts, options: ChoiceOptions, context: Any, as_typed: bool) -> tuple[Arrangement, Any]:
    """Decide what each column is, and keep the answers from the model. Also return what is left of `context`."""
    table = arrangement_of(texts).table
    key = find_column(table.frame.columns, options.answer, table.name) if isinstance(options.answer, str) else None
    use: Use = "texts" if options.last_word else "choices"
    source, context = arrange_for(arrangement_of(texts), use, context, as_typed, key)
    roles = source.roles
    if key is not None and key in (*roles.context_column, *template_columns(table, roles).values(), *roles.column):
        wording = "{key!r} holds the right answers, so the model must not see it. Read without that column."
        raise LogprobeError(wording, kind="answers shown", option="answer", key=key)
    if isinstance(context, str) and not roles.as_typed:
        check_file_names([context], "The context")
    roles.check_whole("A choice")
    if source.conversations is not None or source.ids is not None:
        wording = "choose takes strings. For conversations or token ids, use logprobe pairs or score."
        raise LogprobeError(wording, kind="not strings")
    return source, context


def _number_questions(source: Arrangement, options: ChoiceOptions) -> tuple[Ints, pd.DataFrame]:
    """Return the number of each text's question, and the user's table with a row for each question."""
    table = source.table
    has_choices = source.lists is not None or len(source.roles.column) > 1
    if has_choices and (options.question or options.last_word):
        wording = "question= and last_word=True are for one text in each row. Leave them out for choices."
        raise conflict(wording, "last_word" if options.last_word else "question")
    if source.lists is not None:
        return source.lists.row, source.lists.table.frame
    if has_choices or options.last_word:
        return source.row, table.frame
    if not options.question:
        raise LogprobeError(
            "Each row has one text, so there is nothing to choose among. Name a column of lists, or a column for each "
            "choice; or the column that tells a row's question with question=; or use last_word=True."
        )
    frame = renumber_rows(table.frame)
    keys = [find_column(frame.columns, name, table.name) for name in as_names(options.question)]
    question, _ = group_numbers(frame[keys].map(lambda cell: cell.strip() if isinstance(cell, str) else cell))
    is_common = frame.astype(str).groupby(question).nunique(dropna=False).max() <= 1
    kept = [name for name in frame if name in keys or (is_common[name] and name not in source.roles.column)]
    return question, frame[kept].iloc[np.unique(question, return_index=True)[1]].reset_index(drop=True)


def _split_last_word(questions: Questions) -> Questions:
    """Score only what follows each text's last space, as the published figures for LAMBADA do."""
    parts = [text.rstrip().rpartition(" ") for text in questions.texts]
    contexts = list(map(join_contexts, questions.contexts, [before for before, _, _ in parts]))
    words = [word for _, _, word in parts]
    return replace(questions, contexts=contexts, texts=words, choices=words)


def _choices_are_contexts(questions: Questions) -> bool:
    """Tell whether each question has one text after several contexts, as Winogrande's often have."""
    later = np.flatnonzero(~changes(questions.question))
    texts, contexts = questions.texts, questions.contexts
    return all(texts[i] == texts[i - 1] for i in later) and any(contexts[i] != contexts[i - 1] for i in later)


def _fill_blank(questions: Questions, blank: str | None) -> Questions:
    """Put each choice into the blank of its context, so that the rest of the sentence is what is scored."""
    contexts, texts = [], []
    for i, (sentence, choice) in enumerate(zip(questions.contexts, questions.choices, strict=True)):
        before, *after = BLANK.split(sentence) if blank is None else sentence.split(blank)
        if len(after) != 1:
            wording = (
                "{place}: the context needs one {mark!r}, where the choices go. Correct it. "
                "To score the choices after the whole context, leave out blank= and give as_typed=True."
            )
            raise LogprobeError(wording, kind="no blank", place=questions.place(i), option="blank", mark=blank or "_")
        rest = after[0].strip()
        contexts.append(before + choice if rest else before)
        texts.append(rest or choice)
    return replace(questions, contexts=contexts, texts=texts, varies_context=True)


def first_pass_scores(questions: Questions, columns: Names) -> Floats:
    """Return another system's score for each choice, from a column of numbers or of lists, or a column for each."""
    table = questions.source.table
    names = [find_column(table.frame.columns, name, table.name) for name in as_names(columns)]
    cells = table.frame[names[0]].to_numpy()[questions.row]
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells[:20]):
        picked = [np.ravel(cell)[i : i + 1].tolist() or [None] for cell, i in zip(cells, questions.number, strict=True)]
        scores = numbers_or_nan(pd.Series(np.ravel(picked)))
    elif len(names) == len(questions.source.roles.column) and questions.source.lists is None:
        numbers = np.column_stack([parse_numbers(table.frame[name], table.place, "first_pass") for name in names])
        scores = numbers[questions.row, questions.number if len(names) > 1 else 0]
    else:
        wording = "first_pass must give each choice its score: name a column of lists, or one for each."
        raise LogprobeError(wording, kind="bad value", option="first_pass")
    if (is_missing := np.isnan(scores)).any():
        wording = "{place}: a choice has no first-pass score. Give it one."
        raise LogprobeError(wording, kind="no first pass", place=questions.place(is_missing.argmax()))
    return scores


def find_right_choices(questions: Questions, answer: Any, form: AnswerForm | None) -> tuple[Bools, AnswerForm]:
    """Tell for each choice whether it is right, and in which form the answers are written.

    Unless the form is given, it is the one in which every answer names a choice. A question may have no answer.
    """
    answers = _answer_strings(questions, answer)
    if form is None and pd.Series(answers).groupby(questions.question).nunique().max() > 1:
        form = "flag"
    if form == "flag":
        return _match_flag(questions, answers), form
    right = {name: match(questions, answers) for name, (_, match) in _FORMS.items() if form in (None, name)}
    is_answered = questions.has_any(answers != "")
    unmatched = {name: is_answered & ~questions.has_any(flags) for name, flags in right.items()}
    form = min(right, key=lambda name: unmatched[name].sum())
    if unmatched[form].any():
        choice = np.searchsorted(questions.question, unmatched[form].argmax())
        raise LogprobeError(
            "{place}: the answer {typed!r:.60} names none of the choices, read as {form}. "
            "Correct it, or leave the cell empty.",
            kind="bad answer",
            place=questions.place(choice),
            typed=answers[choice],
            form=_FORMS[form][0],
        )
    if rivals := [name for name in right if not unmatched[name].any() and (right[name] != right[form]).any()]:
        wording = (
            "No answer is 0 and none names a last choice, so they could count from 0 or from 1. Say which, with "
            "answer_is=index (from 0) or answer_is=number (from 1)."
            if rivals == ["number"]
            else f"Each answer could be {_FORMS[form][0]} or {_FORMS[rivals[-1]][0]}. Say which, with "
            f"answer_is={form} or answer_is={rivals[-1]}."
        )
        raise LogprobeError(wording, kind="ambiguous answers", option="answer_is")
    return right[form], form


def _answer_strings(questions: Questions, answer: Any) -> np.ndarray:
    """Return for each choice the answer in its row, as a string."""
    table = questions.source.table
    if isinstance(answer, str):
        cells = table.frame[find_column(table.frame.columns, answer, table.name)].iloc[questions.row].tolist()
    elif len(given := np.atleast_1d(np.array(answer, object)).tolist()) == len(questions.frame):
        cells = [given[number] for number in questions.question]
    else:
        wording = "answer must be the name of a column, or a list with an answer for each question."
        raise LogprobeError(wording, kind="bad value", option="answer")
    if any(isinstance(cell, list | dict | np.ndarray) for cell in cells):
        wording = "An answer is one index, letter or text, and not a list. Name a column of those."
        raise LogprobeError(wording, kind="bad answer", option="answer")
    return np.array(list(map(_normalize, cells)), object)


def _normalize(cell: Any) -> str:
    """Return a cell as a trimmed string, with 2 for the 2.0 of a column that has gaps."""
    return "" if pd.isna(cell) else re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


def _match_flag(questions: Questions, answers: np.ndarray) -> Bools:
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


def _match_text(questions: Questions, answers: np.ndarray) -> Bools:
    """Match answers with the choices' texts. Case counts only where it tells two choices apart."""
    choices = np.array(list(map(_normalize, questions.choices)), object)
    exact = choices == answers
    loose = [choice.casefold() == answer.casefold() for choice, answer in zip(choices, answers, strict=True)]
    return np.where(questions.has_any(exact)[questions.question], exact, np.array(loose, bool))


def _match_column(questions: Questions, answers: np.ndarray) -> Bools:
    numbers = {fold_name(name): number for number, name in enumerate(questions.source.roles.column)}
    return (len(numbers) > 1) & (np.array([numbers.get(fold_name(each), -1) for each in answers]) == questions.number)


# The forms in which an answer can name a choice. Each has its description, and a function that flags those choices.
_FORMS: dict[AnswerForm, tuple[str, Callable[[Questions, np.ndarray], Bools]]] = {
    "index": ("an index from 0", lambda questions, answers: answers == questions.number.astype(str)),
    "number": ("a number from 1", lambda questions, answers: answers == (questions.number + 1).astype(str)),
    "letter": ("a letter", _match_letter),
    "text": ("the choice's text", _match_text),
    "column": ("the name of the choice's column", _match_column),
}
