"""`logprobe.open`, which gives back whatever was stored."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import logprobe
from logprobe.core.errors import LogprobeError
from logprobe.io.migrations import LENGTH
from logprobe.io.names import SIDE_FOLDER
from logprobe.results import store
from logprobe.results.base import AnyPath, Result
from logprobe.results.replies import load_replies

_LARGEST_CALIBRATION = 2**24  # bytes


def open(folder: AnyPath) -> Any:
    """Open a stored result, as the class that it had. It needs no model.

    Args:
        folder: What any result's `save` wrote. Or a finished corpus run, which opens as `Scores` without words and
            tokens. Or a file of an API's replies with their logprobs, which opens as `Scores` that say how sure each
            answer was.
    """
    path = Path(folder).expanduser()
    if _is_calibration(path):
        return logprobe.Calibration.open(path)
    if path.is_file() and path.name != store.MANIFEST:
        return load_replies(path)
    if (path / SIDE_FOLDER).is_dir():
        from logprobe.corpus.opening import scores_of_run

        return scores_of_run(path)
    return store.load(path, _result_class)


def _is_calibration(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        is_small = path.is_file() and path.stat().st_size < _LARGEST_CALIBRATION
        return is_small and json.loads(path.read_bytes())["format"] == LENGTH.name
    return False


def _result_class(kind: str) -> type[Result]:
    """Find a class by its public name. Only that one is imported, and a manifest can name nothing else."""
    found = getattr(logprobe, kind) if kind in dir(logprobe) else None
    if not (isinstance(found, type) and issubclass(found, Result)):
        raise LogprobeError(
            f"This logprobe knows no result of the kind {kind!r}. Upgrade logprobe.", kind="unknown result"
        )
    return found
