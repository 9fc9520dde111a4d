"""Whatever was passed as texts, as tokens: strings after their contexts, conversations, or token ids."""

from dataclasses import dataclass, replace

import numpy as np

from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.inputs.characters import Characters, surplus_bytes
from logprobe.inputs.checks import check_padding, check_rendered_chat
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.chat_template import ChatTemplate
from logprobe.inputs.tokens.encoding import Encoded, encode
from logprobe.inputs.tokens.turns import Turns, render
from logprobe.inputs.tokens.vocabulary import Vocabulary, count_bytes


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


def tokenize_documents(
    vocabulary: Vocabulary, passages: Documents, name: str, *, end_of_turn: bool, markers: bool = False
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
        characters, texts, encoded = decode_ids(vocabulary, passages)
        return Tokenized(texts, characters, encoded, [])
    encoded = encode(vocabulary, passages.texts, passages.leads, markers)
    return Tokenized(passages.texts, Characters(passages.texts), encoded, notes, len(marked))


def check_markers(vocabulary: Vocabulary, passages: Documents, name: str, markers: bool | None) -> None:
    """Refuse text that the model's chat template seems to have rendered, unless the user has said how to read it."""
    is_open = markers is None and not passages.as_typed and passages.conversations is None
    if is_open and vocabulary.tokenizer.chat_template and (marked := _marked(vocabulary, passages)):
        leads = passages.leads or [""] * len(passages.texts)
        typed = {number: leads[number] + passages.texts[number] for number in marked}
        if vocabulary.turn_markers:
            check_rendered_chat(typed, vocabulary.turn_markers, name, passages.place)


def choose_start_ids(vocabulary: Vocabulary, passages: Documents, markers: bool | None) -> tuple[int, ...]:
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


def strip_last_space(vocabulary: Vocabulary, prompt: str) -> str:
    """Where tokens bring their own space, a prompt's last belongs to what follows. Other indentation stays."""
    words = prompt.rstrip(" \xa0")
    if words == prompt or not words or not vocabulary.attaches_spaces:
        return prompt
    return prompt[:-1] if words[-1].isspace() else words


def render_prompts(
    vocabulary: Vocabulary, passages: Documents, name: str, markers: bool | None
) -> tuple[Documents, list[str]]:
    """Conversations as the strings that the model would go on from, with markers and start tokens. Also notes."""
    assert passages.conversations is not None
    template = ChatTemplate(vocabulary, name)
    texts = [template.prompt(each, number) for number, each in enumerate(passages.conversations)]
    for number, marker in {} if markers else _marked(vocabulary, passages).items():
        raise LogprobeError(
            f"A message of conversation {number} holds {marker!r}, which in a prompt would be read as that special "
            "token. Remove it, or if that is meant, give markers=True."
        )
    return replace(passages, texts=texts), _left_out(template.left_out, name)


def typed_marker_notes(vocabulary: Vocabulary, passages: Documents) -> list[str]:
    return _on_markers(_marked(vocabulary, passages))


def _marked(vocabulary: Vocabulary, passages: Documents) -> dict[int, str]:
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


_MOST_BYTE_TOKENS = 8  # that wait for the end of a character


def decode_ids(vocabulary: Vocabulary, passages: Documents) -> tuple[Characters, list[str], Encoded]:
    """The ids may be cut inside a character, whose stray bytes count as they are."""
    rows = passages.ids or []
    contexts = passages.context_ids or [np.empty(0, np.int64)] * len(rows)
    if not passages.as_typed:
        rows = _without_padding(vocabulary, rows, passages)
        contexts = _without_padding(vocabulary, contexts, passages)
    every = np.unique(np.concatenate([np.empty(0, np.int64), *rows, *contexts]))
    if len(every) and every[-1] >= vocabulary.size:
        raise LogprobeError(
            f"The token id {every[-1]:,} is beyond the tokenizer's {vocabulary.size:,} tokens. "
            "Give ids from this model's own tokenizer."
        )
    labels = dict(zip(every.tolist(), vocabulary.decode(list(every[:, None])), strict=True))
    texts = []
    n_bytes = []
    blocks = []  # id, own, start, end
    for row, context in zip(rows, contexts, strict=True):
        first, stop = _inside_frame(vocabulary, row)
        text, spans, n_surplus = _text_of(vocabulary, row[first:stop], labels, opens=not len(context))
        spans = np.pad(spans, ((first, len(row) - stop), (0, 0)), constant_values=((0, len(text)), (0, 0)))
        texts.append(text)
        n_bytes.append(len(text.encode()) - n_surplus)
        before = np.zeros((len(context) * bool(len(row)), 4), np.int64)
        before[:, 0] = context[: len(before)]
        blocks.append(np.concatenate([before, np.column_stack([row, np.ones_like(row), spans])]))
    ids, own, start, end = np.concatenate([np.empty((0, 4), np.int64), *blocks]).T
    bounds = bounds_of(list(map(len, blocks)))
    begins = np.array([_is_inner(labels[number][:1]) for number in ids.tolist()], bool)
    ends = np.array([_is_inner(labels[number][-1:]) for number in ids.tolist()], bool)
    opens_word = ~(begins & np.roll(ends, 1))
    opens_word[bounds[:-1][np.diff(bounds) > 0]] = True
    encoded = Encoded(bounds, ids, own > 0, start, end, np.zeros(len(ids), bool), np.cumsum(opens_word))
    return Characters(texts, surplus=surplus_bytes(texts, n_bytes)), texts, encoded


def _without_padding(vocabulary: Vocabulary, rows: list[Ints], passages: Documents) -> list[Ints]:
    """Leave out the padding token at the edges. One that also starts or ends a text can't be told from that."""
    pad_id = vocabulary.tokenizer.pad_token_id
    if pad_id not in vocabulary.special_ids or pad_id in (
        vocabulary.eos_id,
        vocabulary.unknown_id,
        *vocabulary.start_ids,
    ):
        check_padding(rows, vocabulary.eos_id if pad_id is None else pad_id, passages.place)
        return rows
    kept = (np.flatnonzero(row != pad_id) for row in rows)
    return [row[own[0] : own[-1] + 1] if len(own) else row[:0] for row, own in zip(rows, kept, strict=True)]


def _inside_frame(vocabulary: Vocabulary, row: Ints) -> tuple[int, int]:
    """The tokens that a tokenizer puts around a text spell none of it."""
    start = vocabulary.start_ids
    end = vocabulary.suffix
    first = len(start) if tuple(row[: len(start)]) == start else 0
    n_last = len(end) if tuple(row[first:][len(row) - first - len(end) :]) == end else 0
    return first, len(row) - n_last


def _is_inner(character: str) -> bool:
    """Tell whether a word may go on through it: a letter, a digit, or a byte of either."""
    return character.isalnum() or character in "\ufffd"


def _text_of(vocabulary: Vocabulary, row: Ints, labels: dict[int, str], opens: bool) -> tuple[str, Ints, int]:
    """Return the text, each token's span, and how many more bytes the text has than the tokens."""
    n_surplus = 0
    pieces = []
    spans = np.zeros((len(row), 2), np.int64)
    length = 0
    first = 0
    for stop, number in enumerate(row.tolist(), 1):
        piece = labels[number] if stop == first + 1 else vocabulary.decode([row[first:stop]])[0]
        is_unfinished = piece.endswith("\ufffd") or not piece
        if is_unfinished and stop < len(row) and stop - first < _MOST_BYTE_TOKENS:
            continue
        if "\ufffd" in piece:
            n_surplus += len(piece.encode()) - sum(map(count_bytes, vocabulary.labels(row[first:stop])))
        if opens and not first and not vocabulary.opening(row[:stop]).startswith(" "):
            piece = piece.removeprefix(" ")  # which the tokenizer itself puts before a text
        spans[first:stop] = length, length + len(piece)
        pieces.append(piece)
        length += len(piece)
        first = stop
    return "".join(pieces), spans, n_surplus
