"""Whatever was passed as texts, as tokens: strings after their contexts, conversations, or token ids."""

from dataclasses import dataclass, replace

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.inputs.characters import Characters
from logprobe.inputs.chat import Conversation
from logprobe.inputs.checks import check_rendered_chat
from logprobe.inputs.passages import Passages
from logprobe.inputs.tokens.encoding import Encoded, encode
from logprobe.inputs.tokens.given import spelled
from logprobe.inputs.tokens.template import Template
from logprobe.inputs.tokens.turns import Turns, render
from logprobe.inputs.tokens.vocabulary import Vocabulary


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
        characters = Characters(chat.texts, chat.spacers)
        n_left_out = sum(chat.left_out.values())
        return Tokenized(chat.texts, characters, chat.encoded, notes, len(marked), n_left_out, chat.turns, chat.bos)
    if passages.ids is not None:
        characters, texts, encoded = spelled(vocabulary, passages)
        return Tokenized(texts, characters, encoded, [])
    encoded = encode(vocabulary, passages.texts, passages.leads, markers)
    return Tokenized(passages.texts, Characters(passages.texts), encoded, notes, len(marked))


def check_markers(vocabulary: Vocabulary, passages: Passages, name: str, markers: bool | None) -> None:
    """Refuse text that the model's chat template seems to have rendered, unless the user has said how to read it."""
    is_open = markers is None and not passages.as_typed and passages.conversations is None
    if is_open and vocabulary.tokenizer.chat_template and (marked := _marked(vocabulary, passages)):
        leads = passages.leads or [""] * len(passages.texts)
        typed = {number: leads[number] + passages.texts[number] for number in marked}
        if vocabulary.turn_markers:
            check_rendered_chat(typed, vocabulary.turn_markers, name)


def start_of(vocabulary: Vocabulary, passages: Passages, markers: bool | None) -> tuple[int, ...]:
    """Return the start tokens. Chats that come rendered start with their own first marker, as a conversation does."""
    if (markers or passages.ids is not None) and not vocabulary.prefix and passages.conversations is None:
        for marker in vocabulary.turn_markers[:1]:
            number = vocabulary.tokenizer.convert_tokens_to_ids(marker)
            if passages.ids is not None:
                opens = [number in row[:1] for row in passages.context_ids or passages.ids]
            else:
                opens = [each.startswith(marker) for each in passages.leads or passages.texts]
            if marker in vocabulary.marker_names and opens and all(opens):
                return (number,)
    return vocabulary.start_ids


def without_last_space(vocabulary: Vocabulary, prompt: str) -> str:
    """Where tokens bring their own space, a prompt's last belongs to what follows. Other indentation stays."""
    words = prompt.rstrip(" \xa0")
    if words == prompt or not words or not vocabulary.attaches_spaces:
        return prompt
    return prompt[:-1] if words[-1].isspace() else words


def as_prompts(
    vocabulary: Vocabulary, passages: Passages, name: str, markers: bool | None
) -> tuple[Passages, list[str]]:
    """Conversations as the strings that the model would go on from, with markers and start tokens. Also notes."""
    assert passages.conversations is not None
    template = Template(vocabulary, name)
    texts = [template.prompt(each, number) for number, each in enumerate(passages.conversations)]
    for number, marker in {} if markers else _marked(vocabulary, passages).items():
        raise LogprobeError(
            f"A message of conversation {number} holds {marker!r}, which in a prompt would be read as that special "
            "token. Remove it, or if that is meant, give markers=True."
        )
    return replace(passages, texts=texts), _left_out(template.left_out, name)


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
