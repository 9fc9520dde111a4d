"""The options of scoring, declared once. Settings, a corpus's manifest and the flags all derive from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

CAUSAL, MASKED = "Causal models", "Masked models"


def _option(default: Any, help: str, group: str = "Scoring") -> Any:
    return field(default=default, metadata={"help": help, "group": group})


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the model's objective."""

    window: int | None = _option(
        None, "Most tokens seen at once. By default the model's limit; without context up to 4,096."
    )
    stride: int | None = _option(None, "Tokens between the starts of windows. By default half a window.")
    align: str = _option("start", "Lay windows from a text's start or from its end.", CAUSAL)
    markers: bool | None = _option(None, "Read a typed special token as that token, or as its characters.")
    bos: bool | None = _option(None, "Begin with a start token. By default if there is one.", CAUSAL)
    eos: bool | None = _option(None, "Also score the end of each text. By default in chats and preferences.", CAUSAL)
    temperature: float = _option(1.0, "Divides the logits.")
    entropy: bool = _option(False, "Add the entropy of each prediction.")
    rank: bool = _option(False, "Add each token's rank, and top-1 and top-5 accuracy.")
    top_k: int = _option(0, "Add this many of the likeliest tokens at each position.")
    word_boundary: bool | str | None = _option(
        None, "Correct word scores for the word's end. By default in a study.", CAUSAL
    )
    method: str | None = _option(None, "word-l2r (the default), original, whole-word or random.", MASKED)
    mask_probability: float | None = _option(
        None, "The share of tokens to analyse; with random, to hide at once (0.15).", MASKED
    )
    select: str = _option("random", "Which to analyse: random, content or adaptive.", MASKED)
    seed: int = _option(0, "Fixes which tokens those are.", MASKED)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Those that a public function takes, out of its `locals()`."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})
