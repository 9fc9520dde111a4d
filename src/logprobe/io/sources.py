"""A file on this machine or at a URL: its stored bytes, and whether they have changed."""

import hashlib
import io
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io import limits
from logprobe.io.names import is_local, is_on_web, printable_path, without_secrets
from logprobe.io.writing.atomic import explain_write_errors, is_stream, note_input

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
class Copy(Source):
    """A source whose bytes we hold: those of a pipe, which can be read only once, or of a small or unpacked file."""

    file: IO[bytes]  # in memory, or a temporary file


def source_at(url: str, name: str) -> Source:
    """Look up the size and the stamp of a file."""
    name = without_secrets(name)
    with explain_read_errors(name):
        if is_on_web(url):
            from logprobe.io.web import describe_file  # local files don't wait for httpx

            return Source(printable_path(name), url, *describe_file(url))
        if is_local(url):
            status = os.stat(url)
            return Source(printable_path(name), url, status.st_size, _local_stamp(status))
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
    if is_pipe(path):
        return _copy_pipe(path, io.BytesIO())
    note_input(path.rpartition("::")[2].removeprefix("file://"))  # or its archive
    return source_at(path, path)


def is_pipe(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and (os.fspath(path) == "-" or is_stream(Path(path)))


def copy_pipes(sources: Any) -> list[Any]:
    """Return the user's sources with a temporary file in place of each pipe, so that all can be read several times."""

    def copy(path: str) -> Copy:
        with explain_write_errors(Path(tempfile.gettempdir())):
            source = _copy_pipe(path, tempfile.TemporaryFile())  # noqa: SIM115, it lasts as long as its source
        weakref.finalize(source, source.file.close)
        return source

    given = sources if isinstance(sources, list | tuple) else [sources]
    return [copy(os.fspath(each)) if is_pipe(each) else each for each in given]


def sha256_of(source: Source) -> str:
    with open_source(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_unchanged(source: Source) -> None:
    """Refuse a file that is no longer as it was found. A web server's replies are checked as they are read."""
    if isinstance(source, Copy) or is_on_web(source.url):
        return
    now = source_at(source.url, source.name)
    is_same = now.stamp == source.stamp or (is_local(source.url) and _only_metadata_differs(now, source))
    if now.size != source.size or not is_same:
        wording = "{file} changed while it was being read. Run again once nothing writes to it."
        raise LogprobeError(wording, kind="input changed", file=source.name)


@contextmanager
def open_source(source: Source) -> Iterator[Any]:
    """Open the stored bytes. A failure to get them is a LogprobeError, and so is never taken for damage to the file."""
    if isinstance(source, Copy):
        yield io.BufferedReader(_CheckedFile(source.file, source), CHUNK_BYTES)
        return
    with explain_read_errors(source.name):
        if is_on_web(source.url):
            from logprobe.io.web import WebFile

            file: Any = WebFile(source.url, source.size, source.stamp)
        else:
            system, path = (io, source.url) if is_local(source.url) else find_file_system(source.url)
            file = system.open(path, "rb")  # an archive stays open only as long as its file system is held
    with closing(file):
        yield io.BufferedReader(_CheckedFile(file, source), CHUNK_BYTES)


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


def _local_stamp(status: os.stat_result) -> str:
    """Return a local file's stamp. It has the ctime, which shows an edit that kept the mtime."""
    fields = (
        status.st_mtime,
        status.st_ctime,
        status.st_ino,
        status.st_mode,
        status.st_uid,
        status.st_gid,
        status.st_nlink,
    )
    return " ".join(map(str, fields))


def _only_metadata_differs(now: Source, before: Source) -> bool:
    """Say whether a local file has kept its mtime, and a chmod, a chown or a hard link explains any other ctime.

    The inode alone may differ, because some mounts number their inodes anew on each machine.
    """
    mtime, ctime, inode, *metadata = str(now.stamp).split()
    old_mtime, old_ctime, old_inode, *old_metadata = str(before.stamp).split()
    return mtime == old_mtime and (ctime == old_ctime or (inode == old_inode and metadata != old_metadata))


def _copy_pipe(path: str, file: IO[bytes]) -> Copy:
    """Read a pipe to its end, into a file. A copy in memory has the limit of all that is read whole."""
    name = "standard input" if path == "-" else printable_path(path)
    if path == "-":
        if sys.stdin is None:
            raise LogprobeError("Standard input is closed. Give a file.", kind="read failed")
        note_input("/dev/stdin")  # which may be a file
    with explain_read_errors(name):
        opened = nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")  # noqa: SIM115
    with opened as pipe:
        while True:
            with explain_read_errors(name):
                chunk = pipe.read(CHUNK_BYTES)
            if not chunk:
                file.flush()
                return Copy(name, path, file.tell(), None, file)
            file.write(chunk)
            if isinstance(file, io.BytesIO):
                limits.check_unpacked(name, file.tell())


class _CheckedFile(io.RawIOBase):
    """A file whose failures are our errors, and which notices when it is cut or changed.

    It keeps its own position, because the readers of a copy share one file object, as do those of some file systems.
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
