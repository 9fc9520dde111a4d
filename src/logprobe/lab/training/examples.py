"""What a model is trained on: a text, all of which is learned, or a prompt or conversation, whose answers are."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from logprobe.inputs.conversations import Conversation

_WRITTEN = ("role", "reasoning_content", "content", "tool_calls")


@dataclass(frozen=True)
class Prompted:
    prompt: str  # with the separator after it, if there is one
    answer: str


Example = str | Prompted | Conversation


def strings_within(example: Example) -> Iterator[str]:
    """All that is written in it, for a tokenizer to learn from."""
    if isinstance(example, str):
        yield example
    elif isinstance(example, Prompted):
        yield example.prompt + example.answer
    else:
        values = [message.get(key) for message in example.messages for key in _WRITTEN]
        for value in filter(None, [*values, example.tools]):
            yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def length_of(example: Example) -> int:
    return sum(map(len, strings_within(example)))


def has_something_to_learn(example: Example) -> bool:
    """Scoring gives a blank text no tokens either."""
    if isinstance(example, Conversation):
        return bool(example.turns)
    text = example if isinstance(example, str) else example.answer
    return bool(text) and not text.isspace()
