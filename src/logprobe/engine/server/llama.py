"""llama-server, which ignores `echo`. It is made to write each token in turn, and tells what it thought of it."""

import math
import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.engine.server.backend import Prediction, Route
from logprobe.engine.server.client import Client
from logprobe.inputs.tokens.vocabulary import Vocabulary

_FORCING = 1000  # added to the target's logit. The probabilities in the reply are from before that.
_FIRST_WIDTH = 500


@dataclass(frozen=True)
class LlamaRoute(Route):
    client: Client
    root: str
    model: str
    vocabulary: Vocabulary
    n_slots: int
    build: str

    @property
    def description(self) -> str:
        return f"llama-server {self.build}".strip()

    @property
    def max_top_k(self) -> int:
        return 100

    @property
    def n_side_by_side(self) -> int:
        return min(self.n_slots, self.client.n_requests)

    def predictions(self, ids: list[int], places: list[int], k: int, stop: threading.Event) -> list[Prediction]:
        predictions = []
        for place in places:
            if stop.is_set():
                raise CancelledError
            is_whole = "\ufffd" not in self.vocabulary.decode([np.array([ids[place]])])[0]
            find = self.next_token if is_whole else self._among_likeliest
            predictions.append(find(ids[:place], ids[place], k, stop))
        return predictions

    def _among_likeliest(self, prompt: list[int], target: int, k: int, stop: threading.Event) -> Prediction:
        """The server tells nothing when it has written part of a character, so it is made to write another token."""
        for width in (max(k, _FIRST_WIDTH), self.vocabulary.size):
            top = self.next_token(prompt, self.vocabulary.anchor_id, min(width, self.vocabulary.size), stop).top
            if target in (logprobs := dict(top)):
                return Prediction(logprobs[target], top[:k])
        return Prediction(math.nan, top[:k])

    def next_token(self, prompt: list[int], target: int, k: int = 1, stop: threading.Event | None = None) -> Prediction:
        body = {
            "model": self.model,
            "prompt": prompt,
            "n_predict": 1,
            "n_probs": max(k, 1),
            "temperature": 0,
            "logit_bias": [[target, _FORCING]],
            "post_sampling_probs": False,
            "cache_prompt": True,
        }
        reply = self.client.ask(f"{self.root}/completion", body, stop=stop)
        if reply.get("tokens_evaluated") != len(prompt):
            raise self.faulty(f"is not for the whole prompt of {len(prompt):,} tokens")
        try:
            entry = reply["completion_probabilities"][0]
            top = [(int(each["id"]), self._value(each)) for each in entry["top_logprobs"]]
            if entry["id"] != target:
                raise self.faulty("has another token than was asked for")
            return Prediction(self._value(entry), top)
        except (LookupError, TypeError) as error:
            raise self.faulty("has no log-probability") from error

    def _value(self, entry: dict[str, Any]) -> float:
        return self.value(entry["logprob"])

    def check_vocabulary(self, ids: list[int]) -> None:
        spelled = self.client.ask(f"{self.root}/detokenize", {"model": self.model, "tokens": ids}).get("content")
        if str(spelled).strip() != self.vocabulary.decode([np.array(ids)])[0].strip():
            raise LogprobeError(f"{self.client.address} has other tokens than ours. Name its model's with tokenizer=.")
