"""OpenAI's completions with `echo`, as vLLM and SGLang have them."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.engine.server.backend import Prediction, Route
from logprobe.engine.server.client import Client
from logprobe.inputs.tokens.vocabulary import Vocabulary

_AS_ID = "token_id:"  # vLLM's way to name a token


@dataclass(frozen=True)
class Echo:
    """An entry for each token of the prompt, and then for any that the model wrote."""

    text: str
    tokens: list[str]
    logprobs: list[Any]
    tops: list[dict[str, float] | None]


@dataclass(frozen=True)
class EchoRoute(Route):
    client: Client
    url: str
    model: str
    vocabulary: Vocabulary
    names_ids: bool  # so that the likeliest tokens can be told apart
    takes_ids: bool = True
    adds_start: bool = False  # to a string

    @property
    def description(self) -> str:
        return f"a server's echo of {'token ids' if self.takes_ids else 'strings'}"

    @property
    def max_top_k(self) -> int:
        return 20 if self.names_ids else 0

    def predictions(self, ids: list[int], places: list[int], k: int, stop: threading.Event) -> list[Prediction]:
        echo = self.echo(ids, k, stop=stop)
        self.check_tokens(ids, echo)
        return [Prediction(self.value(echo.logprobs[place]), self._top(echo.tops[place], k)) for place in places]

    def echo(self, ids: list[int], k: int = 1, is_trial: bool = False, stop: threading.Event | None = None) -> Echo:
        """One token is written too, because some servers take `max_tokens: 0` for no limit."""
        body = {
            "model": self.model,
            "prompt": ids if self.takes_ids else self._string(ids),
            "echo": True,
            "logprobs": max(k, 1),
            "max_tokens": 1,
            "temperature": 0,
        }
        if self.names_ids:
            body["return_tokens_as_token_ids"] = True
        reply = self.client.ask(self.url, body, is_trial=is_trial, stop=stop)
        try:
            parts = [*(reply.get("prompt") or [])[:1], reply["choices"][0]]  # Together has the prompt apart
            found = [part.get("logprobs") or {} for part in parts]
            tokens = [str(token) for part in found for token in part.get("tokens") or ()]
            logprobs = [value for part in found for value in part.get("token_logprobs") or ()]
            tops = [top for part in found for top in part.get("top_logprobs") or [None] * len(part.get("tokens") or ())]
            text = "".join(part.get("text") or "" for part in parts)
        except (AttributeError, LookupError, TypeError) as error:
            raise self.faulty("is empty, or no completion") from error
        return Echo(text, tokens, logprobs, tops + [None] * len(tokens))

    def check_tokens(self, ids: list[int], echo: Echo) -> None:
        count = min(len(echo.tokens), len(echo.logprobs))
        if self.takes_ids and count - len(ids) not in (0, 1):
            raise self.faulty(f"has {count:,} log-probabilities for {len(ids):,} tokens")
        if self.names_ids and echo.tokens[: len(ids)] != [f"{_AS_ID}{number}" for number in ids]:
            raise self.faulty("has other tokens than were sent")
        if not self.takes_ids and not (count - len(ids) in (0, 1) and self._is_cut_alike(ids, echo.tokens)):
            raise LogprobeError(
                f"{self.client.address} takes only strings, and cuts {self._string(ids)[:40]!r} into other tokens than "
                "ours. Check that tokenizer= is the model's. If the text is long, use a window that holds all of it."
            )

    def _is_cut_alike(self, ids: list[int], tokens: list[str]) -> bool:
        """Servers differ in how they write markers, spaces and pieces of a character, so only the others can tell."""
        ours = self.vocabulary.decode(list(np.array(ids)[:, None]))
        pairs = (
            pair for number, *pair in zip(ids, ours, tokens, strict=False) if number not in self.vocabulary.special_ids
        )
        return all(own.strip() == token.strip(" ▁Ġ") for own, token in pairs if own.strip().isalnum() and own.isascii())

    def _string(self, ids: list[int]) -> str:
        start = list(self.vocabulary.start_ids)
        if not self.adds_start:
            return self.vocabulary.opening(np.array(ids))
        if ids[: len(start)] != start:
            raise LogprobeError(f"{self.client.address} puts a start token before every text. Leave bos unset.")
        return self.vocabulary.opening(np.array(ids[len(start) :]))

    def _top(self, top: dict[str, float] | None, k: int) -> list[tuple[int, float]]:
        likeliest = sorted((top or {}).items(), key=lambda each: -each[1])[:k]
        return [(int(name.removeprefix(_AS_ID)), self.value(logprob)) for name, logprob in likeliest]
