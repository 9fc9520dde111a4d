"""The folder of a long run that can be stopped and resumed: a corpus run, a filtering or a training."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.migrations import Manifest, StoredFormat
from logprobe.io.writing.atomic import TEMPORARY_NAME, explain_write_errors, temporary_beside, write_text


@dataclass(frozen=True)
class RunFolder:
    """A folder that one run at a time may write to. Its manifest marks it as ours, and so is written first."""

    path: Path
    holds: str  # as a message says it, such as "a scored corpus"
    manifest: Path
    lock: Path
    leftovers: str = ""  # a pattern for the names of what else a killed run may leave, beside our temporary files

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder, and clear what killed runs left there. The system frees the lock of a killed run.

        A run that is refused, or that never writes its manifest, leaves the place as it was.
        """
        lock = FileLock(self.lock, blocking=False)
        with explain_write_errors(self.path):
            self._check_is_ours()
            created = [path for path in self.lock.parents if not path.exists()]
            is_lock_new = not self.lock.exists()
            self.lock.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                wording = "Another run is writing to {folder}. Wait for it, or choose another folder."
                raise LogprobeError(wording, kind="folder locked", folder=self.path) from None
        try:
            self._clear_leftovers()
            yield
        except LogprobeError:
            if is_lock_new:
                with suppress(OSError):
                    self.lock.unlink()
            raise
        finally:
            self._clear_leftovers()
            lock.release()
            if not self.manifest.exists():
                with suppress(OSError):
                    self.lock.unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary folder inside the run's, from which `publish` moves files into place in one step."""
        folder = temporary_beside(self.path / "scratch")
        with self.explain_errors():
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def publish(self, path: Path, folder: Path | None = None) -> None:
        """Move a finished file, or a folder of files, into `folder` once it is on the disk. By default into the run."""
        target = (folder or self.path) / path.name
        for file in path.iterdir() if path.is_dir() else [path]:
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        if path.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        path.replace(target)

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn a failed write into an error which says that the run can be resumed."""
        try:
            yield
        except (OSError, LogprobeError) as error:
            if isinstance(error, LogprobeError) and error.kind != "write failed":
                raise
            cause = error if isinstance(error, OSError) else error.__cause__ or error
            raise LogprobeError(
                "Can't write in {folder}: {why}. "
                "Make room there, and run the same command again: it goes on from the last checkpoint.",
                kind="run stopped",
                folder=self.path,
                why=getattr(cause, "strerror", None) or first_line(cause),
            ) from error

    def _check_is_ours(self) -> None:
        if not self.path.exists() or self.manifest.is_file():
            return
        ours = (self.manifest, self.lock, self.lock.parent)
        if not self.path.is_dir() or not all(path in ours or self._is_leftover(path) for path in self.path.iterdir()):
            wording = "{folder} exists and doesn't hold {holds}. Choose a new or empty folder."
            raise LogprobeError(wording, kind="folder in use", folder=self.path, holds=self.holds)

    def _is_leftover(self, path: Path) -> bool:
        is_temporary = TEMPORARY_NAME.fullmatch(path.name) or re.fullmatch(self.leftovers, path.name)
        return bool(is_temporary) and path != self.manifest

    def _clear_leftovers(self) -> None:
        """Delete the files of killed writers. A writer that is still alive loses its file, and so can't finish."""
        below = self.lock.parent.rglob(".*.tmp") if self.lock.parent != self.path else ()
        with suppress(OSError):
            for path in filter(self._is_leftover, [*self.path.iterdir(), *below]):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


def write_manifest(path: Path, format: StoredFormat, body: Manifest) -> None:
    """Write a manifest of the newest version, whole or not at all. Each item of a top-level list takes one line."""
    header = {"format": format.name, "version": format.version}
    entries = []
    for key, value in (header | body | header).items():
        text = json.dumps(value, indent=2)
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n]"
        entries.append(f"{json.dumps(key)}: {text}".replace("\n", "\n  "))
    write_text(path, "{\n  " + ",\n  ".join(entries) + "\n}\n")
