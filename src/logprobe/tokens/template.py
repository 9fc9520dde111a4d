"""Conversations under a model's own chat template, of which the assistant's turns are the text."""

import re
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from logprobe.errors import LogprobeError, first_line
from logprobe.files.columns import listed
from logprobe.ragged import Ints, bounds_of
from logprobe.text.chat import Conversation
from logprobe.tokens.encoding import Encoded
from logprobe.tokens.vocabulary import Vocabulary

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")  # private-use characters, which no template writes


@dataclass(frozen=True)
class Rendered:
    texts: list[str]  # each conversation's assistant turns, with a line break between them
    spacers: Ints  # where those line breaks are, in the texts laid end to end as `Characters` lays them
    encoded: Encoded
    bos: bool  # the template begins with the start tokens, which have been left to the engine


def render(vocabulary: Vocabulary, conversations: list[Conversation], name: str, end_of_turn: bool) -> Rendered:
    """With `end_of_turn`, the marker that closes an assistant's turn belongs to the text too."""
    if not vocabulary.tokenizer.chat_template or not hasattr(vocabulary.tokenizer, "backend_tokenizer"):
        raise LogprobeError(
            f"The tokenizer of {name} has no chat template. Use a chat model, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct, or give the turns as a context column and a text column."
        )
    roles = {message["role"] for messages in conversations for message in messages}
    if roles and "assistant" not in roles:
        raise LogprobeError(
            f"Only an assistant's turns are scored, and the roles here are {listed(sorted(roles))}. "
            "Call the one to score 'assistant'."
        )
    texts: list[str] = []
    spacers: list[int] = []
    sequences = []
    base = 0
    for number, messages in enumerate(conversations):
        string, spans = _fill(vocabulary, messages, number)
        turns = [(a, b) for a, b, role in spans if role == "assistant" and string[a:b].strip()]
        offsets = list(accumulate((b - a + 1 for a, b in turns), initial=0))
        texts.append("\n".join(string[a:b] for a, b in turns))
        spacers += [base + offset - 1 for offset in offsets[1:-1]]
        base += len(texts[-1]) + 1
        tokens = _tokenize(vocabulary, string, spans) if turns else np.empty((0, 3), np.int64)
        sequences.append(_placed(vocabulary, tokens, turns, offsets, end_of_turn))

    opening = vocabulary.start_ids
    bos = bool(opening) and all(tuple(each[: len(opening), 0]) == opening for each in sequences if len(each))
    if bos:
        sequences = [sequence[len(opening) :] for sequence in sequences]
    ids, own, start, end = np.concatenate([np.empty((0, 4), np.int64), *sequences]).T
    bounds = bounds_of([len(sequence) for sequence in sequences])
    encoded = Encoded(bounds, ids, own > 0, start, end, shared=np.zeros(len(ids), bool), word=np.arange(len(ids)))
    return Rendered(texts, np.array(spacers, np.int64), encoded, bos)


def _fill(vocabulary: Vocabulary, messages: Conversation, number: int) -> tuple[str, list[tuple[int, int, str]]]:
    """The conversation as one string, and the (start, end, role) of each message's content in it.

    A second rendering, with placeholders, shows what is the template's own. Searching for the content would not:
    a reply may repeat the question.
    """
    if not messages:
        return "", []
    marked = list(messages)
    for i, message in enumerate(messages):
        if message["content"]:
            marked[i] = message | {"content": f"\ue000{i}\ue001"}
    try:
        string = vocabulary.tokenizer.apply_chat_template(messages, tokenize=False)
        skeleton = vocabulary.tokenizer.apply_chat_template(marked, tokenize=False)
    except Exception as error:  # a template is a program, and raises what it likes
        raise LogprobeError(
            f"The chat template refuses conversation {number}: {first_line(error)}. Correct it."
        ) from error
    first, *rest = _PLACEHOLDER.split(skeleton)
    at = len(first)
    spans = []
    for index, after in zip(rest[::2], rest[1::2], strict=True):
        message = messages[int(index)]
        content = message["content"]
        forms = (content, content.strip(), content.rstrip(), content.lstrip(), content.lstrip("\n"))
        form = next((form for form in forms if string.startswith(form + after, at)), None)
        if form is None:
            raise LogprobeError(
                f"The chat template rewrites message {index} of conversation {number}, so its words can't be "
                "placed. Remove what the template drops or moves, such as a <think> section."
            )
        spans.append((at, at + len(form), message["role"]))
        at += len(form) + len(after)
    return string, spans


def _tokenize(vocabulary: Vocabulary, string: str, spans: list[tuple[int, int, str]]) -> Ints:
    """Rows of (id, start, end). The template's markers are tokens; one typed in a message is text."""
    encoding = vocabulary.with_markers.encode(string)
    typed = np.zeros(len(string) + 1, bool)
    for start, end, _ in spans:
        typed[start:end] = True

    def is_marker(token: tuple[int, int, int]) -> bool:
        return token[0] in vocabulary.special_ids and not typed[(token[1] + token[2]) // 2]

    rows = []
    encoded = ((i, *span) for i, span in zip(encoding.ids, encoding.offsets, strict=True))
    for markers, run in groupby(encoded, is_marker):
        tokens = np.array(list(run), np.int64)
        if not markers and not vocabulary.special_ids.isdisjoint(tokens[:, 0].tolist()):
            begin = tokens[0, 1]
            pieces = vocabulary.tokenize([string[begin : tokens[-1, 2]]])
            tokens = np.column_stack([pieces.ids, pieces.start + begin, pieces.end + begin])
        rows.append(tokens)
    return np.concatenate(rows)


def _placed(
    vocabulary: Vocabulary, tokens: Ints, turns: list[tuple[int, int]], offsets: list[int], end_of_turn: bool
) -> Ints:
    """Rows of (id, whether it is in an assistant's turn, start and end in the text)."""
    placed = np.zeros((len(tokens), 4), np.int64)
    ids, starts, ends = tokens.T
    placed[:, 0] = ids
    markers = vocabulary.special_ids - {vocabulary.unknown_id}
    is_special = np.isin(ids, list(markers)) | (ids == vocabulary.eos_id)
    for (start, end), offset in zip(turns, offsets, strict=False):
        inside = (ends > start) & (starts < end) & ~is_special
        if end_of_turn:
            inside[np.flatnonzero(is_special & (ends > end))[:1]] = True
        placed[inside, 1] = 1
        placed[inside, 2:] = tokens[inside, 1:].clip(start, end) - start + offset
    return placed
