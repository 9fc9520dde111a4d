"""The vocabulary of an engine that cuts text by itself, and has no tokenizer of transformers."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from logprobe.core.arrays import Ints
from logprobe.inputs.tokens.vocabulary import Pieces, Vocabulary

_TRIAL = "The  Café's cafe\u0301, 12345.6!\n\n\t寿司 İs it? "


@dataclass(frozen=True, repr=False)
class TokenList:
    """The tokens by id, which serve as such a model's `tokenizer`, under the names that transformers uses."""

    name_or_path: str
    tokens: list[str]
    chat_template: str | None = None
    pad_token_id: int | None = None
    added_tokens_decoder: dict[int, Any] = field(default_factory=dict)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        if isinstance(ids, Sequence):
            return [self.tokens[number] for number in ids]
        return self.tokens[ids] if ids < len(self.tokens) else None

    def convert_tokens_to_ids(self, tokens: str | list[str]) -> Any:
        return self._ids.get(tokens) if isinstance(tokens, str) else list(map(self._ids.get, tokens))

    def __len__(self) -> int:
        return len(self.tokens)


class ListedVocabulary(Vocabulary, ABC):
    """A vocabulary whose subclass tokenizes and decodes through its engine."""

    def __init__(
        self,
        tokens: TokenList,
        *,
        bos_id: int | None,
        eos_id: int | None,
        unknown_id: int | None,
        special_ids: Collection[int],
        adds_bos: bool = False,
    ) -> None:
        self.tokenizer = tokens
        self.size = len(tokens)
        self.bos_id = bos_id
        self.eos_id = eos_id
        self.mask_id = None
        self.unknown_id = unknown_id
        self.special_ids = frozenset(special_ids)
        self.takes_templates = True
        self.plain = None
        self.prefix = (bos_id,) if adds_bos and bos_id is not None else ()
        self.suffix = ()

    @abstractmethod
    def tokenize(self, strings: list[str], markers: bool = False) -> Pieces: ...

    @abstractmethod
    def decode(self, rows: list[Ints]) -> list[str]: ...

    def current(self) -> Vocabulary:
        return self

    def opening(self, row: Ints) -> str:
        text = self.decode([row])[0]
        return text.removeprefix(" ") if self._puts_space_first else text

    @cached_property
    def digest(self) -> str:
        spread = np.arange(0, self.size, self.size // 500 + 1)
        ids = self.tokenize([_TRIAL + "".join(self.decode(list(spread[:, None])))]).ids.tolist()
        return hashlib.sha256(json.dumps([self.fingerprint, self.markers, ids]).encode()).hexdigest()

    @cached_property
    def _puts_space_first(self) -> bool:
        return self.decode([self.tokenize(["a"]).ids])[0].startswith(" ")
