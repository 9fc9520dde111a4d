"""What is slow to find out about a model or a machine, kept on disk. Losing it costs only the time."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from logprobe.core.errors import LogprobeError
from logprobe.engine.identity import digest_of
from logprobe.io.writing.atomic import write_text


def remembered(key: list[Any], find_out: Callable[[], Any]) -> Any:
    """`key` is all that the answer depends on. Both are what JSON can hold."""
    folder = Path(os.environ.get("LOGPROBE_CACHE") or user_cache_path("logprobe"))
    path = folder / f"{digest_of(key)[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["check"] == digest_of([key, stored["answer"]]):
            return stored["answer"]
    answer = find_out()
    with suppress(OSError, LogprobeError):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps({"answer": answer, "check": digest_of([key, answer])}))
    return answer
