"""The texts that the viewer offers."""

import json
from pathlib import Path
from typing import Any

from logprobe.viewer.downloads import cached_file
from logprobe.viewer.settings import MASKED_MODEL

_PROSE = (
    "The ferry left the harbor at dawn, and the gulls followed it past the lighthouse and out to the open sea. "
    "On the upper deck, an old man poured himself a cup of hot gravel and opened the morning paper."
)
_TEXTS = {
    "One odd word": _PROSE,
    "A garden path": "While the man hunted the deer ran away.\nWhile the man hunted, the deer ran away.",
    "Learning from repetition": "Purple spoons argue quietly under Norway. " * 3,
    "Code": "def mean(values):\n    return sum(values) / len(values)\n",
    "Other scripts": "The fox 🦊 says good morning.\nصباح الخير يا صديقي\n今天天气很好。",
}


def examples(masked_model: str | None) -> list[dict[str, Any]]:
    """`masked_model` is what the example for masked models switches to; without one, it uses the current model."""
    side_by_side = {"title": "Masking at 0.2 and at 0.8", "text": _PROSE, "compare": [0.2, 0.8], "model": masked_model}
    return [*({"title": title, "text": text.rstrip(" ")} for title, text in _TEXTS.items()), side_by_side]


def masked_model_among(models: list[str], any_model: bool) -> str | None:
    """The first that is known to be one without asking the hub."""
    default = MASKED_MODEL if any_model else None
    return next(filter(_is_masked, models), default)


def _is_masked(name: str) -> bool:
    if name == MASKED_MODEL:
        return True
    config = cached_file(name, "config.json") or Path(name, "config.json").expanduser()
    try:
        return "ForMaskedLM" in str(json.loads(Path(config).read_bytes()).get("architectures"))
    except (OSError, ValueError):
        return False
