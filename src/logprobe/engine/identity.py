"""What tells one model from another, wherever it is stored and on whichever device it runs."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Identity:
    """Settings, calibrations and corpus runs record it, and what a back end has learned holds while it is the same."""

    weights: str  # a digest of all their bytes, and of which adapters are on
    tokenizer: str
    config: dict[str, Any] = field(default_factory=dict)  # not digested: a later transformers may know more keys


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def describe_changes(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> list[str]:
    """Only what both know is compared, because a later release of a library may know more."""
    return [
        f"{prefix}{key} was {before[key]!r:.80} and is now {value!r:.80}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]


def describe_model_changes(before: dict[str, Any], now: dict[str, Any], old_name: str, name: str) -> list[str]:
    """In words, for two identities as they are stored. One model can have two names, and one name two models."""
    changes = []
    if before["tokenizer"] != now["tokenizer"]:
        changes.append(f"the tokenizer of {name} has changed")
    if before["weights"] == now["weights"]:
        return changes + describe_changes(before.get("config", {}), now.get("config", {}), "the model's ")
    if old_name == name:
        return [f"the weights of the model {name} have changed", *changes]
    return [f"the model was {old_name} and is now {name}"]
