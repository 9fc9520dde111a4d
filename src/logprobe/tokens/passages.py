"""Whatever was passed as texts, as tokens: strings after their contexts, conversations, or token ids."""

from dataclasses import dataclass, replace

import numpy as np

from logprobe.display.figures import plural
from logprobe.text.characters import Characters
from logprobe.text.chat import Conversation
from logprobe.text.passages import Passages
from logprobe.tokens.encoding import Encoded, encode
from logprobe.tokens.given import spelled
from logprobe.tokens.template import Template
from logprobe.tokens.turns import Turns, render
from logprobe.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenized:
    texts: list[str]
    characters: Characters
    encoded: Encoded
    notes: list[str]  # what the user should hear
    n_marked: int = 0  # texts in which a special token is typed, and read as characters
    n_left_out: int = 0  # times that a chat template has passed over a part of a conversation
    turns: Turns | None = None
    bos: bool | None = None  # whether a chat template began with the start tokens, which are then left to the engine
    n_cut: int = 0  # texts whose source is cut short


def tokenized(
    vocabulary: Vocabulary, passages: Passages, name: str, *, end_of_turn: bool, markers: bool = False
) -> Tokenized:
    """`name` is the model's. With `end_of_turn`, the marker that closes a conversation's turn belongs to the text."""
    marked = {} if markers else _marked(vocabulary, passages)
    notes = _on_markers(marked)
    if passages.conversations is not None:
        chat = render(vocabulary, passages.conversations, name, end_of_turn, markers)
        notes += _left_out(chat.left_out, name)
        notes += _null_arguments(passages.conversations)
        characters = Characters(chat.texts, chat.spacers)
        n_left_out = sum(chat.left_out.values())
        return Tokenized(chat.texts, characters, chat.encoded, notes, len(marked), n_left_out, chat.turns, chat.bos)
    if passages.ids is not None:
        texts, encoded = spelled(vocabulary, passages.ids, passages.context_ids)
        return Tokenized(texts, Characters(texts), encoded, _padding(vocabulary, passages))
    encoded = encode(vocabulary, passages.texts, passages.leads, markers)
    return Tokenized(passages.texts, Characters(passages.texts), encoded, notes, len(marked))


def as_prompts(vocabulary: Vocabulary, passages: Passages, name: str) -> tuple[Passages, list[str]]:
    """Conversations as the strings that the model would go on from, with markers and start tokens. Also notes."""
    assert passages.conversations is not None
    template = Template(vocabulary, name)
    texts = [template.prompt(each, number) for number, each in enumerate(passages.conversations)]
    notes = _left_out(template.left_out, name)
    if typed_markers(vocabulary, passages):
        notes.append("A special token is typed in a message. In a prompt it is read as that token, and not as text.")
    return replace(passages, texts=texts), notes


def typed_markers(vocabulary: Vocabulary, passages: Passages) -> list[str]:
    return _on_markers(_marked(vocabulary, passages))


def _marked(vocabulary: Vocabulary, passages: Passages) -> dict[int, str]:
    """The first special token in each text that has one."""
    strings = passages.texts
    if passages.conversations is not None:
        strings = list(map(_typed_in, passages.conversations))
    elif passages.leads is not None:
        strings = list(map(str.__add__, passages.leads, strings))
    if not vocabulary.typed_marker.search("\n".join(strings)):
        return {}
    return {i: marker[0] for i, marker in enumerate(map(vocabulary.typed_marker.search, strings)) if marker}


def _on_markers(found: dict[int, str]) -> list[str]:
    if not found:
        return []
    first = min(found)
    return [
        f"A special token is typed in {plural(len(found), 'text')} (the first is {found[first]!r}, in text {first}), "
        "and is read as ordinary characters. If a template put it there, read it as the token with markers=True."
    ]


def _typed_in(conversation: Conversation) -> str:
    contents = "\n".join(message["content"] for message in conversation.messages)
    return contents.replace("<think>", "").replace("</think>", "")


def _left_out(counts: dict[str, int], name: str) -> list[str]:
    return [
        f"The chat template of {name} leaves out {what} in {plural(count, 'conversation')}, so that is neither seen "
        "nor scored. If the model was trained with another template, give that tokenizer."
        for what, count in counts.items()
    ]


def _null_arguments(conversations: list[Conversation]) -> list[str]:
    calls = (call for each in conversations for message in each.messages for call in message.get("tool_calls", ()))
    arguments = (call["function"]["arguments"] for call in calls)
    count = sum(isinstance(own, dict) and None in own.values() for own in arguments)
    if not count:
        return []
    return [
        f"Arguments that are null are scored in {plural(count, 'tool call')}. A data set adds those for the arguments "
        "of other calls. If it did, pass the data set itself or its Parquet file to logprobe.read, which drops them."
    ]


def _padding(vocabulary: Vocabulary, passages: Passages) -> list[str]:
    pad_id = vocabulary.tokenizer.pad_token_id
    rows = (row for row in passages.ids or [] if len(row) > 1)
    n_padded = sum(bool(np.all(row[:2] == pad_id) or np.all(row[-2:] == pad_id)) for row in rows)
    if not n_padded:
        return []
    return [f"Padding tokens are scored like any other in {plural(n_padded, 'text')}. Give the ids without padding."]
