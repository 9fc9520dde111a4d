"""Models that are a file, and not a folder."""

import hashlib
from pathlib import Path

from logprobe.backends.identity import digest_of
from logprobe.backends.remembered import remembered
from logprobe.errors import LogprobeError


def existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise LogprobeError(f"There is no file {name}. Check the path.")
    return path


def digest_of_files(paths: list[Path]) -> str:
    """Of all their bytes. A file is read again only once its size or its times have changed."""
    return digest_of(list(map(_digest, paths)))


def _digest(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    return str(remembered([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read))
