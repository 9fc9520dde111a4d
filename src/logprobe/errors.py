"""What logprobe raises and warns about."""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any


class LogprobeError(Exception):
    """Base of every error that a user can cause. The message names the cause and the fix."""


class LogprobeWarning(UserWarning):
    """The result stands, but there is something about it that the user should know."""


# What to install for an extra whose modules are not named as their packages.
_PACKAGES = {"llama-cpp": "gguf llama-cpp-python"}

_gathered: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def gathering_notes() -> Iterator[list[str]]:
    """What this thread would warn of goes into the list instead."""
    notes: list[str] = []
    before = _gathered.set(notes)
    try:
        yield notes
    finally:
        _gathered.reset(before)


def warn(message: str) -> None:
    """Issue a LogprobeWarning that points at the caller's line, however deep in the package it arises."""
    if (notes := _gathered.get()) is not None:
        return notes.append(message)
    package = str(Path(__file__).parent)
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, LogprobeWarning, stacklevel=level)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__


def optional_module(name: str, extra: str, purpose: str) -> Any:
    """Import a library that comes with one of our extras. `purpose` is the subject of the error's sentence.

    The error names the library's own package, because on an index our name may be a stranger's.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        packages = _PACKAGES.get(extra, name.partition(".")[0])
        raise LogprobeError(f"{purpose} needs {error.name or name}. Run: pip install {packages}") from error
