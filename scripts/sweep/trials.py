"""The texts that each model scores, through logprobe and through its own forward pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import oracle
import tiny
from numpy.typing import NDArray
from tiny import STORY
from torch import nn

import logprobe as lp

Values = NDArray[np.float64]

_WORDS = STORY.split()
_TOP_K = 3


@dataclass(frozen=True)
class Trial:
    name: str
    texts: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    every: int = 1  # of its texts, those that are checked: the others are there to fill batches and trees


def _shuffled(n_words: int, seed: int) -> str:
    return " ".join(np.random.default_rng(seed).choice(_WORDS, n_words))


CAUSAL = [
    Trial(
        "mixed lengths",
        [
            *(f"The {' '.join(_WORDS[i : i + 2 + i % 9])}" for i in range(0, 45, 7)),
            *(" ".join(_WORDS[:n]) for n in (1, 13, 15, 30)),
            *(f"{STORY} {ending}" for ending in ("Then it rained.", "Then it snowed.", "Nobody waved.")),
            "Go.",
            "Go.",
        ],
    ),
    Trial("past the context length", [f"{STORY} {_shuffled(90, 0)}"]),
    # A tree of over 512 nodes runs in stages on a CPU. Its paths fit inside the windows of local attention.
    Trial("a large tree", [_shuffled(14, seed) for seed in range(40)], {"context": " ".join(_WORDS[:12])}, every=13),
    Trial("entropy and top_k", [STORY, " ".join(_WORDS[:9])], {"entropy": True, "top_k": _TOP_K}),
]
MASKED = [
    Trial("mixed lengths", [STORY[:132], "the lighthouse", "the football", "go"]),
]


def tokenizer_for(masked: bool) -> Any:
    return tiny.masked_tokenizer() if masked else tiny.causal_tokenizer()


def found_values(scores: lp.Scores, trial: Trial) -> Values:
    """All that is checked of a trial, in nats and in one array."""
    parts = []
    for i in range(0, len(trial.texts), trial.every):
        tokens = scores.tokens[scores.tokens.text_id == i]
        parts.append(tokens.logprob.to_numpy())
        if trial.options.get("entropy"):
            parts.append(tokens.entropy_bits.to_numpy() * np.log(2))
            parts.append(np.concatenate(tokens.top_logprobs.to_list()))
    return np.concatenate(parts)


def expected_values(module: nn.Module, trial: Trial, masked: bool, window: int) -> Values:
    """The same, from each text alone."""
    tokenizer = tokenizer_for(masked)
    windows = {"window": window, "stride": window // 2}
    texts = trial.texts[:: trial.every]
    if masked:
        return np.concatenate([oracle.masked(module, tokenizer, text, **windows) for text in texts])

    context = trial.options.get("context", "")
    n_context = len(oracle.ids_of(tokenizer, context))
    parts = []
    for text in texts:
        ids = oracle.ids_of(tokenizer, f"{context} {text}".strip())
        rows = np.stack(oracle.predictions(module, ids, **windows))  # [tokens, vocabulary]
        parts.append(rows[np.arange(len(ids)), ids][n_context:])
        if trial.options.get("entropy"):
            finite = rows.clip(min=-1e4)
            parts.append(-(np.exp(finite) * finite).sum(-1))
            parts.append(-np.sort(-rows)[:, :_TOP_K].ravel())
    return np.concatenate(parts)
