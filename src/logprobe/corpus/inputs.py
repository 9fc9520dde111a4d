"""The files of a corpus."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.io.finding import find_files, is_data
from logprobe.io.names import is_local
from logprobe.io.sources import Source, source_at


def patterns_of(inputs: Any) -> list[str]:
    given = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not given or hasattr(inputs, "shape") or not all(isinstance(each, str | os.PathLike) for each in given):
        raise LogprobeError(
            "A corpus is one or more paths, globs or URLs, or a data set. For texts in memory, use logprobe.score."
        )
    return list(map(os.fspath, given))


def find_sources(patterns: list[str], output: Path, is_input: Callable[[str], bool] | None = None) -> list[Source]:
    """The files that the paths, globs, folders and URLs name, each once, and none that is in `output`."""

    def is_in_output(path: str) -> bool:
        return is_local(path) and output.is_dir() and Path(os.path.realpath(path)).is_relative_to(output.resolve())

    def is_wanted(path: str) -> bool:
        return not is_in_output(path) and (is_input or is_data)(path)

    found: dict[str, Source] = {}
    for pattern in (each.removeprefix("file://") for each in patterns):
        path = os.path.expanduser(pattern)
        if pattern == "-" or (os.path.exists(path) and not os.path.isdir(path) and not os.path.isfile(path)):
            raise LogprobeError("A corpus is read more than once, so it can't be standard input or a pipe. Give files.")
        if is_in_output(path):
            raise LogprobeError(f"{pattern} is inside the output folder {output}. Give the output a folder of its own.")
        for file in find_files(pattern, True, is_wanted, may_be_plain=True):
            url = os.path.abspath(file) if is_local(file) else file
            name = os.path.normpath(file) if is_local(file) else file
            found.setdefault(url, source_at(url, name))
    return list(found.values())
