"""The check that every stored format shares."""

import json
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError


def read_versioned(path: Path, format: str, newest: int) -> dict[str, Any]:
    """A JSON object with a `format` and a `version`. Damage raises OSError, ValueError, KeyError or TypeError."""
    stored = json.loads(path.read_bytes())
    if stored["format"] != format:
        raise ValueError(f"its format is {stored['format']!r}")
    if stored["version"] > newest:
        raise LogprobeError(
            f"{path} has format version {stored['version']}, and this logprobe reads up to {newest}. Upgrade logprobe."
        )
    return stored
