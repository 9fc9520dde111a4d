"""What kind of task a file holds, and whether it is sound. Nothing here needs a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from logprobe.analyses.choices.exam import read_exam
from logprobe.analyses.choices.pairs import read_sides
from logprobe.analyses.options import ChoiceOptions, PairOptions
from logprobe.core.errors import LogprobeError
from logprobe.inputs.arrangement import Texts, given_of
from logprobe.inputs.documents import make_documents
from logprobe.inputs.read import read
from logprobe.inputs.tasks import holds_questions, named_texts, pair_table, passage_table

TaskKind = Literal["questions", "last_word", "pairs", "text"]


@dataclass(frozen=True)
class Task:
    """A task that has been read and checked.

    Its `texts` go to `choose` for questions and last words, to `pairs` for pairs, and to `score` for text, with the
    options that were given and no others.
    """

    kind: TaskKind
    texts: Texts
    layout: str | None  # the benchmark that was recognised, such as "ARC"
    n_items: int  # with any copies
    items: Any = None  # the `Exam` or the `Sides`, which are ready for any model
    options: Any = None  # the `ChoiceOptions` or `PairOptions` that go with them


def task_kind(texts: Texts, options: Mapping[str, Any] | None = None) -> TaskKind:
    """Tell what the texts hold: by any `options` that only one verb takes, or else by their content."""
    given = {name for name, value in (options or {}).items() if value is not None and value is not False}
    table, roles = given_of(texts)
    named = named_texts(roles)
    if "last_word" in given:
        return "last_word"
    if given & {"answer", "answer_is", "choices", "question", "blank"} or holds_questions(table, roles):
        return "questions"
    if (
        len(named) == 2
        or any(len(names) == 2 for _, names in roles.media_columns)
        or (not named and pair_table(table) is not None)
    ):
        return "pairs"
    return "last_word" if named in ([], ["text"]) and passage_table(table) is not None else "text"


def read_task(source: Any, options: Mapping[str, Any] | None = None, kind: TaskKind | None = None) -> Task:
    """Read a task whole, and refuse all that its verb would refuse before it loads a model.

    Args:
        source: What `logprobe.read` takes, or what it has returned.
        options: The keywords for the task's verb, with any `examples` read already. Those of scoring are ignored.
        kind: What the task is, if `task_kind` is not to tell.
    """
    texts = source if isinstance(source, Texts) else read(source)
    options = dict(options or {})
    kind = kind or task_kind(texts, options)
    as_typed = bool(options.get("as_typed"))
    if kind == "text":
        documents = make_documents(texts, options.get("context"), options.get("joiner"), as_typed)
        return Task(kind, texts, None, documents.n_texts)
    declared = PairOptions if kind == "pairs" else ChoiceOptions
    own: Any = declared(**{name: value for name, value in options.items() if name in declared.model_fields})
    if kind == "pairs":
        sides = read_sides(texts, None, own, as_typed)
        return Task(kind, texts, sides.layout, len(sides.frame), sides, own)
    exam = read_exam(texts, own, as_typed)
    if not exam.asked.last_word and (exam.right is None or not exam.right.any()):
        wording = "The questions of {table} have no answers, so there is no accuracy. Name their column with answer=."
        raise LogprobeError(wording, kind="no answers", option="answer", table=exam.asked.source.table.name)
    return Task(kind, texts, exam.asked.layout, len(exam.asked.frame), exam, own)
