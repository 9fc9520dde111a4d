"""A folder that one run at a time may write to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from logprobe.core.errors import LogprobeError
from logprobe.io.writing.atomic import explain_write_errors


@contextmanager
def claim(
    folder: Path, lock_file: Path, manifest: Path, kind: str, is_leftover: Callable[[Path], bool]
) -> Iterator[None]:
    """The system frees the lock of a killed run. One that never writes its manifest leaves the place as it was.

    A folder without a manifest may hold only what `is_leftover` knows as that of such a run.
    """
    lock = FileLock(lock_file, blocking=False)
    with explain_write_errors(folder):
        if (
            folder.exists()
            and not manifest.is_file()
            and not (folder.is_dir() and all(map(is_leftover, folder.iterdir())))
        ):
            raise LogprobeError(f"{folder} exists and doesn't hold {kind}. Choose a new or empty folder.")
        new = [path for path in lock_file.parents if not path.exists()]
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise LogprobeError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
        if not manifest.exists():
            with suppress(OSError):
                lock_file.unlink(missing_ok=True)
                for path in new:
                    path.rmdir()
