"""A record of the files that have been read, written and named as outputs, so that no output takes another's place.

In Python the record lasts as long as the process, because a result can't tell all the files that went into it. On the
command line it lasts for one command.
"""

import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from logprobe.core.errors import LogprobeError

AnyPath = str | os.PathLike[str]


@dataclass
class _Ledger:
    read: set[Hashable] = field(default_factory=set)
    written: set[Hashable] = field(default_factory=set)
    reserved: dict[Hashable, str] = field(default_factory=dict)  # with the option that names each


_ledgers = [_Ledger()]


@contextmanager
def new_ledger() -> Iterator[None]:
    """Keep a record of its own for one command."""
    _ledgers.append(_Ledger())
    try:
        yield
    finally:
        _ledgers.pop()


def note_input(path: AnyPath) -> None:
    """Protect a file that is read. One that we have just written stays ours to write again."""
    ledger = _ledgers[-1]
    stamp = _stamp(path)
    if stamp is None or stamp in ledger.written:
        return
    for key in _keys(path) & ledger.reserved.keys():
        raise also_an_input(path, ledger.reserved[key])
    ledger.read |= _keys(path)


def note_written(path: AnyPath) -> None:
    _ledgers[-1].read -= _keys(path)
    _ledgers[-1].written.add(_stamp(path))


def reserve(path: AnyPath, option: str) -> None:
    """Keep a place for one of a command's outputs, so that no input or other output may be there."""
    check_unread(path, option)
    reserved = _ledgers[-1].reserved
    for key in _keys(path) & reserved.keys():
        raise LogprobeError(f"{path} is named for two outputs, {reserved[key]} and {option}. Give each its own name.")
    reserved.update(dict.fromkeys(_keys(path), option))


def check_unread(path: AnyPath, option: str = "the output") -> None:
    if _stamp(path) is not None and _keys(path) & _ledgers[-1].read:
        raise also_an_input(path, option)


def also_an_input(path: AnyPath, option: str) -> LogprobeError:
    return LogprobeError(f"{path} is also an input, and would be lost. Give {option} another name.")


def _keys(path: AnyPath) -> set[Hashable]:
    """The path finds a file again after it was edited, and the stamp finds it under another name."""
    return {key for key in (os.path.realpath(path), _stamp(path)) if key is not None}


def _stamp(path: AnyPath) -> tuple[int, ...] | None:
    """Return None unless there is a regular file. A system uses an inode again, so that alone won't do."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
