"""What people call the columns of their tables. A pattern is matched against a whole folded name."""

import re
from collections.abc import Iterable
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.io.columns import fold_name, listed

# Contexts, in the order in which a model reads them.
_PASSAGE = r"(?:\w+ )?passage|article|paragraph|story|dialog(?:ue)?"
_REQUESTS = ("input", ".*prefix", "frame|sentence frame", "(?:user )?prompt|user", "query")
CONTEXTS = [
    re.compile(rf"(?:{name})s?(?: ?text| stem|(?: input)? ids)?")
    for name in ("system(?: prompt)?", "instruction", _PASSAGE, "context", *_REQUESTS)
] + [QUESTION := re.compile(r"(?:question|problem)s?(?: ?text| stem|(?: input)? ids)?")]
FRAME = re.compile(r"context|prompt|.*prefix|.*frame")  # which a single word may follow
MAY_BE_LABEL = re.compile(rf"context|question|prefix|frame|{_PASSAGE}")
MAY_BE_NAME = re.compile(r"system|user|article|paragraph|story|dialog(?:ue)?")  # and is a context only if it is prose
STEM = re.compile(r"ctx|goal|premise|stem|sentence|text")  # which may come before choices
NAME = re.compile(r".*(?:id|name|index|source|url|split|file)")  # which tells a row from others, and is no text

ANSWER = re.compile(
    r"(?:(?:correct|final|long|short|best|gold|model|canonical|reference) )?"
    r"(?:answer|completion|response|output|continuation|reply|solution|chosen|rejected|generation|assistant"
    r"|gold|reference|target(?=s| text))s?(?: ?text| response|(?: input)? ids| ?[a-z\d])?(?:\..+)?"
)
REPLY_NAMES = ("completion", "chosen", "rejected", "response", "answer", "output")  # to a prompt of messages
WORD = re.compile(r"word|target|(?:target|critical) word")
CHOICES = re.compile(r"choices|options|endings|candidates|alternatives")
CHOICE_OBJECTS = re.compile(rf"{CHOICES.pattern}|target scores")  # the last is BIG-bench's
CHOICE = re.compile(r"[a-h]|(?:option|choice|ending|alternative|sol) ?[a-z\d]")
KEY = re.compile(r"(?:correct |gold )?(?:ans|answer|answerkey|answer key|gold|label|key|correct|reference)s?")
BEGINNING = re.compile(r".*(?:prefix|context|preamble|beginning).*")
ENDING = re.compile(r"ending|continuation|completion|suffix|property phrase")
_SIDES = {
    "good": re.compile(r"(?:.*[^a-z])?(?:good|grammatical|acceptable|chosen)(?:[^a-z].*)?"),
    "bad": re.compile(r"(?:.*[^a-z])?(?:bad|ungrammatical|unacceptable|rejected)(?:[^a-z].*)?"),
}

STIMULUS = re.compile(r"(?:sentences?|stim|stimul(?:us|i))(?: text)?")
ITEM = re.compile(r"(?:item|pair) ?(?:id|number|num|no|nr)?")
REGION = re.compile(r"region(?: ?(?:id|name|no|nr|num|number))?")
CONDITION = re.compile(r"cond(?:ition)?(?: ?(?:name|id|label))?|version|type")
GROUP = re.compile(r"(?:item|sent|sentence|story|text|passage|trial|doc|document)[ .]?(?:id|number|num|no|nr|index)?")
PART_OF_TEXT = re.compile(r"(?:sent|para|line|page|turn|utt|clause|verse|speaker).*")
POSITION = re.compile(
    r"zone|region|position|pos|(?:word|token|region|ia|w)[ .]?(?:id|n|no|nr|num|number|index|idx|order|pos|position)"
    r"|index|idx|order|seq|serial position|word .*in (?:sentence|trial|text|story)(?: number)?"
)
SURE_POSITION = re.compile(r"zone|region|position|.*(?:n|no|nr|num|number)|.+(?:pos|order|index|idx)")  # in any steps
TIME = re.compile(r"(?:.* |mean.*)?(?:rt|time|duration|ms)s?(?: .*)?")


def is_called(pattern: re.Pattern[str], name: Any) -> bool:
    return pattern.fullmatch(fold_name(name)) is not None


def called(pattern: re.Pattern[str], names: Iterable[Any]) -> list[Any]:
    return [name for name in names if is_called(pattern, name)]


def are_answers(columns: list[Any]) -> bool:
    """Tell whether the columns are named as answers or choices are, and so follow a question."""
    are_versions = [fold_name(name) for name in columns] == ["a", "b"]
    if len(columns) > 1 and called(CHOICE, columns) == columns and not are_versions:
        return True
    return all(is_called(ANSWER, name) or is_called(CHOICES, name) for name in columns)


def may_have_context(column: Any) -> bool:
    """Tell whether a lone text column is named as an answer is, or as a word that completes a frame."""
    return are_answers([column]) or is_called(WORD, column)


def side_column(columns: Iterable[Any], side: str) -> Any:
    """Return the column of the "good" or the "bad" texts of minimal pairs."""
    found = called(_SIDES[side], columns)
    for word in ("sentence", "prefix"):  # BLiMP and COMPS also have columns for the words that differ
        if len(found) > 1:
            found = [name for name in found if word in fold_name(name)] or found
    if len(found) != 1:
        wording = "Name the column of {side} texts with " + side + "=. The columns are {columns}."
        raise LogprobeError(wording, kind="unclear column", option=side, side=side, columns=listed(columns))
    return found[0]
