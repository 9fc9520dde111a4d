"""Where a corpus's files are, on this machine or at an fsspec URL, and whether they have changed."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec

from logprobe.corpus.files.record import Format
from logprobe.errors import LogprobeError, first_line
from logprobe.text.files import names

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(names.JSON_SUFFIXES, "jsonl"),
    **dict.fromkeys(names.DELIMITER_OF, "csv"),
    ".parquet": "parquet",
    ".txt": "text",
}
# What file systems report that changes with a file's content. For a local file, "created" is its ctime.
_STAMPS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")


@dataclass(frozen=True)
class Source:
    name: str  # as the user would write it
    url: str  # an absolute path, if the file is local
    size: int
    stamp: str | None  # if this is the same, so is the content


def find_sources(patterns: list[str], output: Path) -> list[Source]:
    """The files that the paths, globs, folders and URLs name, each once, and none that is in `output`."""
    found: dict[str, Source] = {}
    inside = f"{output.resolve()}{os.sep}"
    for pattern in patterns:
        if pattern == "-":
            raise LogprobeError("A corpus is read more than once, so it can't be standard input. Give its files.")
        if not (urls := _matches(pattern)):
            raise LogprobeError(f"No file to read matches {pattern[:200]!r}. Check the path.")
        if not (urls := [url for url in urls if not (is_local(url) and os.path.realpath(url).startswith(inside))]):
            raise LogprobeError(f"{pattern} is inside the output folder {output}. Give the output a folder of its own.")
        is_relative = is_local(pattern) and not os.path.isabs(os.path.expanduser(pattern))
        for url in sorted(urls, key=names.natural_order):
            found.setdefault(url, source_at(url, os.path.relpath(url) if is_relative else url))
    return list(found.values())


def source_at(url: str, name: str) -> Source:
    with _explained(name):
        system, path = _locate(url)
        system.invalidate_cache(path)
        info = system.info(os.path.realpath(path) if is_local(url) else path)
    if info.get("size") is None:
        raise LogprobeError(f"The server doesn't tell the size of {name}. Download the file, and give its path.")
    stamp = " ".join(str(info[key]) for key in _STAMPS if info.get(key))
    return Source(names.as_text(name), url, info["size"], stamp or None)


def is_local(url: str) -> bool:
    return "://" not in url


def path_in(url: str) -> str:
    """The address without a web URL's query."""
    return urlsplit(url)._replace(query="", fragment="").geturl() if url.startswith(("http://", "https://")) else url


def suffix_of(url: str) -> str:
    return names.suffix_of(path_in(url))


def sha256_of(source: Source) -> str:
    with opened(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_unchanged(source: Source) -> None:
    if source_at(source.url, source.name) != source:
        raise LogprobeError(f"{source.name} changed while it was being read. Run again once nothing writes to it.")


@contextmanager
def opened(source: Source) -> Iterator[io.BufferedReader]:
    """The stored bytes. A failure to get them is a LogprobeError, and so is never taken for damage to the file."""
    with _explained(source.name):
        system, path = _locate(source.url)
        file = system.open(path, "rb")
    with file:
        yield io.BufferedReader(_Explaining(file, source))


class _Explaining(io.RawIOBase):
    """Keeps its own position, because some file systems give every reader of a file the same object."""

    def __init__(self, file: Any, source: Source) -> None:
        self._file, self._source, self._position = file, source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with _explained(self._source.name):
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _locate(url: str) -> tuple[Any, str]:
    return (fsspec.filesystem("file"), url) if is_local(url) else fsspec.core.url_to_fs(url)


def _matches(pattern: str) -> list[str]:
    pattern = pattern.removeprefix("file://")
    with _explained(pattern):
        system, path = _locate(os.path.abspath(os.path.expanduser(pattern)) if is_local(pattern) else pattern)
        if system.isfile(path):
            return [path if is_local(pattern) else pattern]
        if system.isdir(path):
            paths = [p for p in system.find(path) if suffix_of(p) in SUFFIXES and "/." not in p.removeprefix(path)]
            # A folder of tables often has a README.txt or a licence beside them.
            paths = [p for p in paths if suffix_of(p) != ".txt"] or paths
        else:  # as in a shell, * doesn't match a hidden file
            hidden = Path(path).name.startswith(".")
            paths = [p for p in system.glob(path) if system.isfile(p) and Path(p).name.startswith(".") == hidden]
    if is_local(pattern):
        return paths
    # A file system drops the protocol from its paths, and some drop the host too.
    bare, _, behind = pattern.partition("::")
    prefix = bare.rstrip("/").removesuffix(path.strip("/"))
    if prefix == bare.rstrip("/"):
        return [system.unstrip_protocol(p) for p in paths]
    return [prefix + p.lstrip("/") + (f"::{behind}" if behind else "") for p in paths]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise LogprobeError(f"Can't read {name}: {first_line(error)}. Install what that protocol needs.") from error
    except FileNotFoundError as error:
        raise LogprobeError(f"{name} is not there. Put it back, where every worker can read it.") from error
    except Exception as error:  # each file system has errors of its own
        why = getattr(error, "strerror", None) or first_line(error)
        raise LogprobeError(f"Can't read {name}: {why}. Check the address and your access to it.") from error
