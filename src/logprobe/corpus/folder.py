"""The output folder: what is where, who may write there, and which shards are finished."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from logprobe.corpus.manifest import SIDE, manifest_path
from logprobe.errors import LogprobeError

_FOOTER = "logprobe.shard"


@dataclass(frozen=True)
class Counts:
    n_documents: int = 0  # that have a row of scores
    n_set_aside: int = 0
    n_tokens: int = 0
    n_scored: int = 0
    n_unknown: int = 0
    logprob: float = 0.0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def tokens_path(folder: Path, number: int) -> Path:
    return shard_path(folder / SIDE / "tokens", number)


def set_aside_path(folder: Path, number: int) -> Path:
    return shard_path(folder / SIDE / "set_aside", number).with_suffix(".jsonl")


def footer(run: str, number: int, counts: Counts) -> dict[str, str]:
    return {_FOOTER: json.dumps({"id": run, "shard": number} | asdict(counts))}


def finished(folder: Path, run: str, n_shards: int, tokens: bool) -> dict[int, Counts]:
    """The shards that are whole, belong to this run, and still have their side files."""
    found = {}
    for number in range(n_shards):
        with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            stored = json.loads(pq.read_metadata(shard_path(folder, number)).metadata[_FOOTER.encode()])
            is_ours, counts = (stored.pop("id"), stored.pop("shard")) == (run, number), Counts(**stored)
            if tokens:
                pq.read_metadata(tokens_path(folder, number))
            if is_ours and (not counts.n_set_aside or set_aside_path(folder, number).exists()):
                found[number] = counts
    return found


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock of a killed one, and a run that never began leaves nothing."""
    side, is_new = folder / SIDE, not folder.exists()
    try:
        if not is_new and not manifest_path(folder).exists() and not _is_unused(folder):
            raise LogprobeError(f"{folder} exists and doesn't hold a scored corpus. Choose a new or empty folder.")
        side.mkdir(parents=True, exist_ok=True)
        lock = FileLock(side / "lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise LogprobeError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise LogprobeError(f"Can't write to {folder}: {error.strerror or error}. Choose another place.") from error
    try:
        _remove_temporaries(folder)
        yield
    finally:
        _remove_temporaries(folder)
        if not manifest_path(folder).exists():
            with suppress(OSError):
                os.unlink(lock.lock_file)
                side.rmdir()
                if is_new:
                    folder.rmdir()
        lock.release()


def _is_unused(folder: Path) -> bool:
    return folder.is_dir() and all(each.name == SIDE for each in folder.iterdir())


def _remove_temporaries(folder: Path) -> None:
    """What killed writers left. One that is still alive loses its file, and so can't finish."""
    for file in [*folder.glob(".part-*.tmp"), *(folder / SIDE).rglob(".*.tmp")]:
        with suppress(OSError):
            file.unlink()
