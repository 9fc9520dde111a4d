"""The digests that tell one model from another, and the cache on disk for what is slow to find out about one."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from logprobe.core.errors import LogprobeError
from logprobe.io.writing.atomic import note_input, write_text


@dataclass(frozen=True)
class Identity:
    """A model's identity, wherever it is stored and runs. Settings, calibrations and corpus runs record it."""

    weights: str  # a digest of all their bytes, and of which adapters are on
    tokenizer: str
    config: dict[str, Any] = field(default_factory=dict)  # not digested: a later transformers may know more keys


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def digest_of_files(paths: list[Path]) -> str:
    """Return a digest of all the files' bytes. A file is read again only once its size or its times have changed."""
    return digest_of(list(map(_digest_of_file, paths)))


def _digest_of_file(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    note_input(path)
    status = path.stat()
    return str(cached_on_disk([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read))


def describe_changes(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> list[str]:
    """Return a phrase for each value that differs. A key that only one has is skipped: a later release may add keys."""
    return [
        f"{prefix}{key} was {before[key]!r:.80} and is now {value!r:.80}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]


def describe_model_changes(before: dict[str, Any], now: dict[str, Any], old_name: str, name: str) -> list[str]:
    """Return a phrase for each difference between two stored identities. A model's name alone decides nothing."""
    changes = []
    if before["tokenizer"] != now["tokenizer"]:
        changes.append(f"the tokenizer of {name} has changed")
    if before["weights"] == now["weights"]:
        return changes + describe_changes(before.get("config", {}), now.get("config", {}), "the model's ")
    if old_name == name:
        return [f"the weights of the model {name} have changed", *changes]
    return [f"the model was {old_name} and is now {name}"]


def cached_on_disk(key: list[Any], compute: Callable[[], Any]) -> Any:
    """Return `compute()`, or its stored answer. `key` lists all that the answer depends on, and both must be JSON.

    A damaged or unwritable cache costs only time.
    """
    folder = Path(os.environ.get("LOGPROBE_CACHE") or user_cache_path("logprobe"))
    path = folder / f"{digest_of(key)[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["check"] == digest_of([key, stored["answer"]]):
            return stored["answer"]
    answer = compute()
    with suppress(OSError, LogprobeError):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps({"answer": answer, "check": digest_of([key, answer])}))
    return answer
