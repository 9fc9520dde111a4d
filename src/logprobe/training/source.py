"""Whatever the user gave, as a stream of strings. No more than one file is in memory at a time."""

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from logprobe.errors import LogprobeError, first_line, warn
from logprobe.files.columns import as_names
from logprobe.text.chat import is_conversation
from logprobe.text.files.sources import paths_of
from logprobe.text.files.table import Reading
from logprobe.text.passages import passages_of
from logprobe.text.read import read
from logprobe.training.large_files import parts_of

_TEXTS_AT_ONCE = 1024
_LONGEST_PATH = 1024


def strings_of(given: Any, output: Path) -> Iterator[str]:
    """Paths and tables are read. Other strings are texts: no path is long enough to be mistaken for a corpus."""
    sources = given if isinstance(given, list | tuple) else [given]
    if sources and all(map(_names_files, sources)):
        yield from strings_in(sources, output)
    elif hasattr(type(given), "columns") or hasattr(type(given), "column_names") or _are_records(sources):
        yield from _strings(read(given))
    elif isinstance(given, Iterator):
        try:
            while some := list(islice(given, _TEXTS_AT_ONCE)):
                yield from _strings(some)
        except OSError as error:  # or it would pass for a failure to write
            raise LogprobeError(f"Can't read the texts: {first_line(error)}. Check their source.") from error
    else:
        yield from _strings(given)


def strings_in(sources: Any, output: Path, **options: Any) -> Iterator[str]:
    """What `read(sources, **options)` holds. The run's own files are no input, though a folder may hold them."""
    named = [name for role in ("column", "context_column", "group", "order") for name in as_names(options.get(role))]
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            yield from _strings(read(source, **options))
            continue
        for path in paths_of(os.fspath(source), Reading(tuple(named))):
            if path == "-" or not Path(path).resolve().is_relative_to(output.expanduser().resolve()):
                for part in parts_of(path, options):
                    yield from _strings(part)


def _names_files(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if len(source) > _LONGEST_PATH or not source.isprintable():
        return False
    path = os.path.expanduser(source)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _are_records(sources: Any) -> bool:
    return bool(sources) and isinstance(sources[0], dict) and not is_conversation(sources)


def _strings(given: object) -> list[str]:
    passages = passages_of(given, None, None)
    if passages.conversations is not None:
        warn("A conversation is trained on as its turns, a line each, without a chat template.")
        return ["\n".join(message["content"] for message in messages) for messages in passages.conversations]
    if passages.leads is None:
        return passages.texts
    return [lead + text for lead, text in zip(passages.leads, passages.texts, strict=True)]
