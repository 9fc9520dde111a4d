"""The files of a corpus."""

import os
from collections.abc import Callable
from pathlib import Path

from logprobe.errors import LogprobeError
from logprobe.files.finding import find_files
from logprobe.files.names import is_local
from logprobe.files.sources import Source, source_at


def find_sources(patterns: list[str], output: Path, is_input: Callable[[str], bool] | None = None) -> list[Source]:
    """The files that the paths, globs, folders and URLs name, each once, and none that is in `output`."""

    def is_in_output(path: str) -> bool:
        return is_local(path) and output.is_dir() and Path(os.path.realpath(path)).is_relative_to(output.resolve())

    def is_wanted(path: str) -> bool:
        return not is_in_output(path) and (is_input is None or is_input(path))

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
