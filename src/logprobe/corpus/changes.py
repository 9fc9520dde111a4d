"""What differs between a manifest and the run that would resume it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.corpus.manifest import Input
from logprobe.engine.identity import describe_model_changes
from logprobe.io.names import without_secrets
from logprobe.io.sources import Source

_MOST_SHOWN = 10


def refuse(folder: Path, changes: list[str]) -> None:
    if changes:
        more = f"; and {len(changes) - _MOST_SHOWN:,} more" if len(changes) > _MOST_SHOWN else ""
        raise LogprobeError(
            f"{folder} holds another run: {'; '.join(changes[:_MOST_SHOWN])}{more}. "
            "Put that back to resume, or choose a new folder."
        )


def changed_model(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A model is known by its content, so its folder may move."""
    if before["dtype"] != now["dtype"]:
        return [f"dtype was {before['dtype']} and is now {now['dtype']}"]
    return describe_model_changes(before, now, _label(before), _label(now))


def _label(model: dict[str, Any]) -> str:
    return f"{model['name']} at {model['revision']}" if model["revision"] else model["name"]


def changed_content(pairs: list[tuple[Input, Source]], digests: Callable[[list[Source]], dict[str, str]]) -> list[str]:
    """A file is read again only if its stamp can't vouch for it. `digests` gives the SHA-256 for each URL."""
    resized = [(old, new) for old, new in pairs if old.source.size != new.size]
    if resized:
        return [f"{new.name} had {old.source.size:,} bytes and now has {new.size:,}" for old, new in resized]
    doubtful = [(old, new) for old, new in pairs if new.stamp is None or new.stamp != old.source.stamp]
    found = digests([new for _, new in doubtful])
    return [f"the content of {new.name} has changed" for old, new in doubtful if found[new.url] != old.sha256]


def paired(inputs: list[Input], sources: list[Source], folder: Path) -> list[tuple[Input, Source]]:
    """Each input with the file that it is now. An address may have been signed anew."""
    left: dict[str, list[Source]] = {}
    for source in sources:
        left.setdefault(without_secrets(source.url), []).append(source)
    pairs = []
    changes = []
    for each in inputs:
        if namesakes := next(filter(None, (left.get(without_secrets(url)) for url in each.places(folder))), None):
            pairs.append((each, namesakes.pop(0)))
        else:
            changes.append(f"{without_secrets(each.source.name)} is no longer among the inputs")
    refuse(folder, changes + [f"{source.name} is a new input" for sources in left.values() for source in sources])
    return pairs
