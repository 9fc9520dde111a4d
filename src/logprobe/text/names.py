"""What people call the columns of their tables. A pattern is matched against a whole folded name."""

import re
from collections.abc import Iterable
from typing import Any

from logprobe.files.columns import folded

# Contexts, in the order in which a model reads them.
CONTEXTS = [
    re.compile(rf"(?:{name})s?(?: text| stem|(?: input)? ids)?")
    for name in ("system prompt", "instruction", "passage", "context", "input", ".*prefix", "prompt", "query")
] + [QUESTION := re.compile(r"(?:question|problem)s?(?: text| stem|(?: input)? ids)?")]
FRAME = re.compile(r"context|prompt|.*prefix")  # which a single word may follow
MAY_BE_LABEL = re.compile(r"context|passage|question|prefix")
STEM = re.compile(r"ctx|goal|premise|stem|sentence|story|article|text")  # which may come before choices

ANSWER = re.compile(
    r"(?:answer|completion|response|output|continuation|reply|solution|chosen|rejected)s?"
    r"(?: text| response|(?: input)? ids| ?[a-z\d])?"
)
WORD = re.compile(r"word|target|(?:target|critical) word")
CHOICES = re.compile(r"choices|options|endings|candidates|alternatives")
CHOICE = re.compile(r"[a-h]|(?:option|choice|ending|alternative|sol) ?[a-z\d]")
KEY = re.compile(r"(?:correct |gold )?(?:ans|answer|answerkey|answer key|gold|label|key|correct|reference)s?")
BEGINNING = re.compile(r".*(?:prefix|context|preamble|beginning).*")
ENDING = re.compile(r"ending|continuation|suffix|property phrase")
SIDES = {
    "good": re.compile(r"(?:.*[^a-z])?(?:good|grammatical|acceptable|chosen)(?:[^a-z].*)?"),
    "bad": re.compile(r"(?:.*[^a-z])?(?:bad|ungrammatical|unacceptable|rejected)(?:[^a-z].*)?"),
}

STIMULUS = re.compile(r"sentences?|stimul(?:us|i)")
ITEM = re.compile(r"item ?(?:id|number|num|no|nr)?")
CONDITION = re.compile(r"cond(?:ition)?(?: ?(?:name|id|label))?|version")
GROUP = re.compile(r"(?:item|sent|sentence|story|text|passage|trial|doc|document)[ .]?(?:id|number|num|no|nr|index)?")
PART_OF_TEXT = re.compile(r"(?:sent|para|line|page|turn|utt|clause|verse|speaker).*")
POSITION = re.compile(
    r"zone|region|position|pos|(?:word|token|region|ia|w)[ .]?(?:id|n|no|nr|num|number|index|idx|order|pos|position)"
)
TIME = re.compile(r"(?:.* |mean.*)?(?:rt|time|duration|ms)s?(?: .*)?")


def is_called(pattern: re.Pattern[str], name: Any) -> bool:
    return pattern.fullmatch(folded(name)) is not None


def called(pattern: re.Pattern[str], names: Iterable[Any]) -> list[Any]:
    return [name for name in names if is_called(pattern, name)]
