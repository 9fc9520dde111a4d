"""Training examples, and a spool that keeps them on disk so that a stream can be read several times.

An example is a text, all of which is learned, or a prompt or conversation, of which only the answers are.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from logprobe.core.errors import warn
from logprobe.inputs.conversations import Conversation

Item = TypeVar("Item")

_CHARACTERS_AT_ONCE = 1 << 18
_WRITTEN = ("role", "reasoning_content", "content", "tool_calls")


@dataclass(frozen=True)
class Prompted:
    prompt: str  # with the separator after it, if there is one
    answer: str


Example = str | Prompted | Conversation


def strings_of(example: Example) -> Iterator[str]:
    """Yield all that is written in an example."""
    if isinstance(example, str):
        yield example
    elif isinstance(example, Prompted):
        yield example.prompt + example.answer
    else:
        values = [message.get(key) for message in example.messages for key in _WRITTEN]
        for value in filter(None, [*values, example.tools]):
            yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def length_of(example: Example) -> int:
    return sum(map(len, strings_of(example)))


def has_something_to_learn(example: Example) -> bool:
    """Say whether there is an answer or a text. A blank one doesn't count, just as scoring gives it no tokens."""
    if isinstance(example, Conversation):
        return bool(example.turns)
    text = example if isinstance(example, str) else example.answer
    return bool(text) and not text.isspace()


def in_batches(items: Iterable[Item], n_characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield as many items as are tokenized or hashed at once."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += n_characters(item)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def open_temporary(folder: Path) -> IO[bytes]:
    """Open a file without a name on the folder's disk. The system frees it even after a kill.

    It lies beside the folder if it can, because NFS and Windows do list such files.
    """
    parent = folder.resolve().parent
    is_usable = parent.stat().st_dev == folder.stat().st_dev and os.access(parent, os.W_OK)
    return tempfile.TemporaryFile(dir=parent if is_usable else folder)


# Before each example stand a byte for its kind and seven for its length. A manifest's digest of the text includes them.
_KINDS = (str, Prompted, Conversation)
_LENGTH_BYTES = 7


class Spool:
    """The examples that have something to learn, in a file."""

    def __init__(self, examples: Iterable[Example], file: IO[bytes]) -> None:
        self._file = file
        self.n_examples = self.n_characters = n_unanswered = 0
        self.kinds: set[type] = set()
        digest = hashlib.sha256()
        for example in examples:
            if not has_something_to_learn(example):
                n_unanswered += not isinstance(example, str)
                continue
            kind, data = _serialize(example)
            for part in (bytes([_KINDS.index(kind)]), len(data).to_bytes(_LENGTH_BYTES), data):
                file.write(part)
                digest.update(part)
            self.kinds.add(kind)
            self.n_examples += 1
            self.n_characters += length_of(example)
        file.flush()
        self.digest = digest.hexdigest()
        if n_unanswered:
            warn(
                "Left out: {count:row} without an answer. "
                "That is the text after a context, or in a conversation a turn with the role 'assistant'.",
                kind="no answer",
                count=n_unanswered,
            )

    @property
    def has_answers(self) -> bool:
        return bool(self.kinds - {str})

    def __iter__(self) -> Iterator[Example]:
        at = 0
        for _ in range(self.n_examples):
            self._file.seek(at)  # another iterator may have moved it
            header = self._file.read(1 + _LENGTH_BYTES)
            kind = _KINDS[header[0]]
            data = self._file.read(int.from_bytes(header[1:]))
            at += len(header) + len(data)
            yield data.decode() if kind is str else kind(**json.loads(data))


def _serialize(example: Example) -> tuple[type, bytes]:
    if isinstance(example, str):
        return str, example.encode()
    # Stored runs have digests of conversations without an empty field `options`.
    fields = {name: value for name, value in vars(example).items() if value or name != "options"}
    return type(example), json.dumps(fields, default=str).encode()
