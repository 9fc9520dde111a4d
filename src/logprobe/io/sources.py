"""A file on this machine or at an fsspec URL: its stored bytes, and whether they have changed."""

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
from logprobe.io import limits, web
from logprobe.io.compression import CHUNK_BYTES
from logprobe.io.names import as_text, is_local, is_on_web, without_secrets
from logprobe.io.writing.ledger import note_input

# What file systems report that changes with a file's content.
_STAMPS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")


@dataclass(frozen=True)
class Source:
    name: str  # as the user would write it
    url: str  # a path, if the file is local
    size: int
    stamp: str | None  # if this is the same, so is the content


@dataclass(frozen=True)
class InMemory(Source):
    """A pipe's content, which can be read only once, or a file that has been unpacked."""

    data: bytes = field(repr=False)


def source_at(url: str, name: str) -> Source:
    name = without_secrets(name)
    with explained(name):
        if is_on_web(url):
            return Source(as_text(name), url, *web.described(url))
        if is_local(url):
            status = os.stat(url)
            return Source(as_text(name), url, status.st_size, f"{status.st_mtime} {status.st_ctime}")
        system, path = located(url)
        system.invalidate_cache(path)
        info = system.info(path)
    if info.get("size") is None:
        raise LogprobeError(f"The server doesn't tell the size of {name}. Download the file, and give its path.")
    stamp = " ".join(str(info[key]) for key in _STAMPS if info.get(key))
    return Source(as_text(name), url, info["size"], stamp or None)


def file_or_pipe(path: str) -> Source:
    """`path` may be "-", for standard input."""
    note_input("/dev/stdin" if path == "-" else path.rpartition("::")[2].removeprefix("file://"))  # or its archive
    if path == "-":
        if sys.stdin is None:
            raise LogprobeError("Standard input is closed. Give a file.")
        return _piped(sys.stdin.buffer, "standard input", path)
    if not is_local(path) or os.path.isfile(path):
        return source_at(path, path)
    with explained(path):
        pipe = Path(path).open("rb")  # noqa: SIM115
    with pipe:
        return _piped(pipe, as_text(path), path)


def sha256_of(source: Source) -> str:
    with opened(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_unchanged(source: Source) -> None:
    """Refuse a file that is no longer as it was found. A web server's replies are checked as they are read."""
    if not isinstance(source, InMemory) and not is_on_web(source.url):
        now = source_at(source.url, source.name)
        if (now.size, now.stamp) != (source.size, source.stamp):
            wording = "{file} changed while it was being read. Run again once nothing writes to it."
            raise LogprobeError(wording, kind="input changed", file=source.name)


@contextmanager
def opened(source: Source) -> Iterator[Any]:
    """The stored bytes. A failure to get them is a LogprobeError, and so is never taken for damage to the file."""
    if isinstance(source, InMemory):
        yield io.BytesIO(source.data)
        return
    with explained(source.name):
        if is_on_web(source.url):
            file: Any = web.WebFile(source.url, source.size, source.stamp)
        else:
            system, path = (io, source.url) if is_local(source.url) else located(source.url)
            file = system.open(path, "rb")  # an archive stays open only as long as its file system is held
    with closing(file):
        yield io.BufferedReader(_Explaining(file, source))


def located(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path there."""
    import fsspec  # which local files don't wait for

    return fsspec.core.url_to_fs(url)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """What a library says may hold the whole address, so a traceback shows only our message."""
    try:
        yield
    except Exception as error:  # each file system has errors of its own
        why = getattr(error, "strerror", None) or first_line(error)
        message = (
            f"Can't read {without_secrets(name)}: {without_secrets(why)}. Check the address and your access to it."
        )
        if isinstance(error, ImportError):
            message = f"Can't read {without_secrets(name)}: {why}. Install what that protocol needs."
        elif isinstance(error, FileNotFoundError):
            message = f"{without_secrets(name)} is not there. Put it back, where every worker can read it."
        raise LogprobeError(message) from (error if is_local(name) else None)


def _piped(pipe: Any, name: str, path: str) -> InMemory:
    held = io.BytesIO()
    while True:
        with explained(name):
            chunk = pipe.read(CHUNK_BYTES)
        if not chunk:
            return InMemory(name, path, held.tell(), None, held.getvalue())
        held.write(chunk)
        limits.check_unpacked(name, held.tell())


class _Explaining(io.RawIOBase):
    """Keeps its own position, because some file systems give every reader of a file the same object."""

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
        with explained(self._source.name):
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
            if not data and self._position < self._source.size and not is_local(self._source.url):
                raise EOFError(f"it ends after {self._position:,} of its {self._source.size:,} bytes")
        if is_local(self._source.url):  # so no byte of another version is ever handed on
            check_unchanged(self._source)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
