"""A file on this machine or at a URL: its stored bytes, and whether they have changed."""

import hashlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io import limits
from logprobe.io.names import is_local, is_on_web, printable_path, without_secrets
from logprobe.io.writing.atomic import note_input

CHUNK_BYTES = 1 << 16  # always the same, so that every reader of a damaged stream gets equally far
# What file systems report that changes with a file's content.
_STAMPS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")


@dataclass(frozen=True)
class Source:
    """A file as it was when we found it."""

    name: str  # as the user would write it
    url: str  # a path, if the file is local
    size: int
    stamp: str | None  # if this is the same, so is the content


@dataclass(frozen=True)
class InMemory(Source):
    """A pipe's content, which can be read only once, or a file that has been unpacked."""

    data: bytes = field(repr=False)


def source_at(url: str, name: str) -> Source:
    """Look up the size and the stamp of a file."""
    name = without_secrets(name)
    with explain_read_errors(name):
        if is_on_web(url):
            from logprobe.io.web import describe_file  # local files don't wait for httpx

            return Source(printable_path(name), url, *describe_file(url))
        if is_local(url):
            status = os.stat(url)
            return Source(printable_path(name), url, status.st_size, f"{status.st_mtime} {status.st_ctime}")
        system, path = find_file_system(url)
        system.invalidate_cache(path)
        info = system.info(path)
    if info.get("size") is None:
        wording = "The server doesn't tell the size of {file}. Download the file, and give its path."
        raise LogprobeError(wording, kind="read failed", file=name)
    stamp = " ".join(str(info[key]) for key in _STAMPS if info.get(key))
    return Source(printable_path(name), url, info["size"], stamp or None)


def resolve_source(path: str) -> Source:
    """Return the source for a path that the user gave, and protect it from outputs. "-" is standard input."""
    note_input("/dev/stdin" if path == "-" else path.rpartition("::")[2].removeprefix("file://"))  # or its archive
    if path == "-":
        if sys.stdin is None:
            raise LogprobeError("Standard input is closed. Give a file.", kind="read failed")
        return _read_pipe(sys.stdin.buffer, "standard input", path)
    if not is_local(path) or os.path.isfile(path):
        return source_at(path, path)
    with explain_read_errors(path):
        pipe = Path(path).open("rb")  # noqa: SIM115
    with pipe:
        return _read_pipe(pipe, printable_path(path), path)


def sha256_of(source: Source) -> str:
    with open_source(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_unchanged(source: Source) -> None:
    """Refuse a file that is no longer as it was found. A web server's replies are checked as they are read."""
    if not isinstance(source, InMemory) and not is_on_web(source.url):
        now = source_at(source.url, source.name)
        if (now.size, now.stamp) != (source.size, source.stamp):
            wording = "{file} changed while it was being read. Run again once nothing writes to it."
            raise LogprobeError(wording, kind="input changed", file=source.name)


@contextmanager
def open_source(source: Source) -> Iterator[Any]:
    """Open the stored bytes. A failure to get them is a LogprobeError, and so is never taken for damage to the file."""
    if isinstance(source, InMemory):
        yield io.BytesIO(source.data)
        return
    with explain_read_errors(source.name):
        if is_on_web(source.url):
            from logprobe.io.web import WebFile

            file: Any = WebFile(source.url, source.size, source.stamp)
        else:
            system, path = (io, source.url) if is_local(source.url) else find_file_system(source.url)
            file = system.open(path, "rb")  # an archive stays open only as long as its file system is held
    with closing(file):
        yield io.BufferedReader(_CheckedFile(file, source))


def find_file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path there."""
    import fsspec  # which local files don't wait for

    return fsspec.core.url_to_fs(url)


@contextmanager
def explain_read_errors(name: str) -> Iterator[None]:
    """Turn any failure into our error. A library's may hold a password, so a traceback doesn't show it for a URL."""
    try:
        yield
    except Exception as error:  # each file system has errors of its own
        wording = "Can't read {file}: {why}. Check the address and your access to it."
        if isinstance(error, ImportError):
            wording = "Can't read {file}: {why}. Install what that protocol needs."
        elif isinstance(error, FileNotFoundError):
            wording = "{file} is not there. Put it back, where every worker can read it."
        why = without_secrets(getattr(error, "strerror", None) or first_line(error))
        cause = error if is_local(name) else None
        raise LogprobeError(wording, kind="read failed", file=without_secrets(name), why=why) from cause


def _read_pipe(pipe: Any, name: str, path: str) -> InMemory:
    held = io.BytesIO()
    while True:
        with explain_read_errors(name):
            chunk = pipe.read(CHUNK_BYTES)
        if not chunk:
            return InMemory(name, path, held.tell(), None, held.getvalue())
        held.write(chunk)
        limits.check_unpacked(name, held.tell())


class _CheckedFile(io.RawIOBase):
    """A file whose failures are our errors, and which notices when it is cut or changed.

    It keeps its own position, because some file systems give every reader of a file the same object.
    """

    def __init__(self, file: Any, source: Source) -> None:
        self._file = file
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with explain_read_errors(self._source.name):
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
            if not data and self._position < self._source.size and not is_local(self._source.url):
                raise EOFError(f"it ends after {self._position:,} of its {self._source.size:,} bytes")
        if is_local(self._source.url):  # so no byte of another version is ever handed on
            check_unchanged(self._source)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
