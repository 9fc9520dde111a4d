"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from logprobe.errors import LogprobeError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: Path) -> None:
    """Fail now, and not after the work, if `path` can't be written."""
    if path.is_dir():
        raise LogprobeError(f"{path} is a folder. Give a file name, such as {path / 'scores.csv'}.")
    check_creatable(path)


def check_no_input(path: Path, inputs: Iterable[str], flag: str) -> None:
    if path.exists() and any(Path(each).exists() and path.samefile(each) for each in inputs):
        raise LogprobeError(f"{path} is also an input, and would be lost. Give {flag} another name.")


def check_creatable(path: Path) -> None:
    with explained(path):
        trial = _beside(path.resolve())
        trial.touch()
        trial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once the block has ended well."""
    target = path.resolve()  # write through a link
    temporary = _beside(target)
    try:
        with explained(path):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        if temporary.exists():
            temporary.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, with its line ends as they are."""
    with replacing(Path(path).expanduser()) as temporary:
        temporary.write_bytes(text.encode())


@contextmanager
def replacing_folder(path: Path, ours: set[str]) -> Iterator[Path]:
    """Yields a temporary folder, which takes the place of `path`. Files in it that are not `ours` move along."""
    target = path.resolve()
    temporary = _beside(target)
    old = _beside(target)
    try:
        with explained(path):
            temporary.mkdir()
            yield temporary
            if target.exists():
                target.rename(old)
            temporary.rename(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        if old.exists() and not target.exists():
            old.rename(target)
        elif old.exists():
            for file in old.iterdir():
                if file.name not in ours:
                    file.rename(target / file.name)
            shutil.rmtree(old)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise LogprobeError(f"Can't write {path}: the folder {path.parent} doesn't exist. Create it.") from error
    except OSError as error:
        fix = "Make room there, or choose another place." if error.errno in _NO_ROOM else "Choose another place."
        raise LogprobeError(f"Can't write {path}: {error.strerror or error}. {fix}") from error
