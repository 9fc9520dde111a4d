"""Files that appear whole or not at all."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from logprobe.core.errors import LogprobeError
from logprobe.io.writing.ledger import also_an_input, check_unread, note_written
from logprobe.io.writing.runs import is_part_of_run

TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_stream(path: Path) -> bool:
    """Say whether the path is a pipe or a device, which is written into and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_writable(path: Path) -> None:
    """Fail now, and not after the work, if `path` can't or mustn't be written."""
    _check_replaceable(path)
    if not is_stream(path):
        check_creatable(path)


def _check_replaceable(path: Path) -> None:
    if os.path.isdir(path):
        raise LogprobeError(f"{path} is a folder. Give a file name, such as {path / 'scores.csv'}.")
    check_unread(path)
    check_unprotected(path)
    if os.path.isfile(path) and is_part_of_run(path.resolve()):
        raise LogprobeError(f"{path} is part of a saved run, which would no longer open. Choose another name.")


def check_unprotected(path: Path) -> None:
    """A rename would pass over a file's permissions, and root over all of them."""
    if os.path.exists(path) and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise LogprobeError(f"{path} is write-protected. Choose another name, or make it writable.")


def check_no_input(path: Path, inputs: Iterable[str], flag: str) -> None:
    """Refuse to replace the inputs of a run, which this process may never have read."""
    if os.path.isfile(path) and any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise also_an_input(path, flag)


def check_creatable(path: Path) -> None:
    with explain_write_errors(path):
        trial = temporary_beside(path.resolve())
        trial.touch()
        trial.unlink()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once the block has ended well."""
    target = path.resolve()  # write through a link
    temporary = temporary_beside(target)
    try:
        with explain_write_errors(path):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        if temporary.exists():
            temporary.unlink()


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path for an output that a user has named, unless that would replace what they must keep."""
    _check_replaceable(path)
    if is_stream(path):
        with explain_write_errors(path), TemporaryDirectory(prefix="logprobe-") as folder:
            yield (temporary := Path(folder, "output"))
            with suppress(BrokenPipeError), temporary.open("rb") as whole, path.open("wb") as stream:
                shutil.copyfileobj(whole, stream)
        return
    with replacing_file(path) as temporary:
        yield temporary
    note_written(path)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, with its line ends as they are."""
    with writing_output(Path(path).expanduser()) as temporary:
        temporary.write_bytes(text.encode())


@contextmanager
def replacing_files(folder: Path, old: list[str], new: list[str]) -> Iterator[Path]:
    """Yield a temporary folder, whose `new` files then take the place of the `old` ones. No other file is moved.

    The first name of each list is the manifest, which leaves first and comes last, so that two runs are never mixed.
    """
    target = folder.resolve()
    is_new = not target.exists()
    temporary = temporary_beside(target if is_new else target / "saving")
    moves = [(target / name, temporary / f"{name}.old") for name in old]
    moves += [(temporary / name, target / name) for name in reversed(new)]
    begun: list[tuple[Path, Path]] = []
    with explain_write_errors(folder):
        try:
            temporary.mkdir()
            yield temporary
            for name in set(old) & set(new):
                shutil.copymode(target / name, temporary / name)
            for source, place in [(temporary, target)] if is_new else moves:
                begun.append((source, place))
                source.rename(place)
        except BaseException:
            for source, place in reversed(begun):
                if not os.path.lexists(source):
                    place.rename(source)
            shutil.rmtree(temporary, ignore_errors=True)  # only once the old files are back
            raise
    shutil.rmtree(temporary, ignore_errors=True)
    for name in new:
        note_written(target / name)


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        wording = "Can't write {path}: {why}. Choose another place."
        if isinstance(error, FileNotFoundError):
            wording = "Can't write {path}: the folder {path.parent} doesn't exist. Create it."
        elif error.errno in _NO_ROOM:
            wording = "Can't write {path}: {why}. Make room there, or choose another place."
        raise LogprobeError(wording, kind="write failed", path=path, why=error.strerror or error) from error
