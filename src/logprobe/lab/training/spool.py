"""The examples on disk, so that a stream can be read several times."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from logprobe.core.errors import warn
from logprobe.core.wording import plural
from logprobe.inputs.conversations import Conversation
from logprobe.lab.training.examples import Example, Prompted, has_something_to_learn, length_of

# Before each example stand a byte for its kind and seven for its length. A run's digest of its text includes them.
_KINDS = (str, Prompted, Conversation)
_LENGTH_BYTES = 7


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]
    n_examples: int
    n_characters: int
    kinds: frozenset[type]
    digest: str

    @property
    def has_answers(self) -> bool:
        return bool(self.kinds - {str})

    def __iter__(self) -> Iterator[Example]:
        at = 0
        for _ in range(self.n_examples):
            self.file.seek(at)  # another reading may have moved it
            header = self.file.read(1 + _LENGTH_BYTES)
            kind = _KINDS[header[0]]
            data = self.file.read(int.from_bytes(header[1:]))
            at += len(header) + len(data)
            yield data.decode() if kind is str else kind(**json.loads(data))


def spool(examples: Iterable[Example], file: IO[bytes]) -> Spool:
    """Examples with nothing to learn are dropped."""
    digest = hashlib.sha256()
    n_examples = n_characters = n_unanswered = 0
    kinds = set()
    for example in examples:
        if not has_something_to_learn(example):
            n_unanswered += not isinstance(example, str)
            continue
        kind, data = _stored(example)
        for part in (bytes([_KINDS.index(kind)]), len(data).to_bytes(_LENGTH_BYTES), data):
            file.write(part)
            digest.update(part)
        kinds.add(kind)
        n_examples += 1
        n_characters += length_of(example)
    file.flush()
    if n_unanswered:
        warn(
            f"Left out: {plural(n_unanswered, 'row')} without an answer. "
            "That is the text after a context, or in a conversation a turn with the role 'assistant'."
        )
    return Spool(file, n_examples, n_characters, frozenset(kinds), digest.hexdigest())


def _stored(example: Example) -> tuple[type, bytes]:
    if isinstance(example, str):
        return str, example.encode()
    # Stored runs have digests of conversations without the field `options`.
    fields = {name: value for name, value in vars(example).items() if value or name != "options"}
    return type(example), json.dumps(fields, default=str).encode()
