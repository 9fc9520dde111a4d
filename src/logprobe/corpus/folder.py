"""The output folder: what is where, who may write there, and which shards are finished."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import LogprobeError
from logprobe.corpus.manifest import manifest_path
from logprobe.io.names import SIDE_FOLDER, is_local
from logprobe.io.writing.claims import claim

_FOOTER = "logprobe.shard"


@dataclass(frozen=True)
class Counts:
    n_documents: int = 0  # that have a row of scores
    n_set_aside: int = 0
    n_tokens: int = 0
    n_scored: int = 0
    n_unknown: int = 0
    logprob: float = 0.0
    n_marked: int = 0  # documents with a typed special token
    n_left_out: int = 0  # parts of conversations that the chat template passes over
    n_cut: int = 0  # documents whose context didn't fit
    n_gaps: int = 0  # documents with a token that a server gave no value for
    n_lost: int = 0  # about how many bytes of text the tokenizer dropped or changed

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def local_path(path: object, what: str) -> Path:
    if isinstance(path, str | os.PathLike) and is_local(plain := os.fspath(path).removeprefix("file://")):
        return Path(plain).expanduser()
    raise LogprobeError(f"{what} must be a path on a local or shared file system. Give one.")


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def tokens_path(folder: Path, number: int) -> Path:
    return shard_path(folder / SIDE_FOLDER / "tokens", number)


def set_aside_path(folder: Path, number: int) -> Path:
    return shard_path(folder / SIDE_FOLDER / "set_aside", number).with_suffix(".jsonl")


def footer(run: str, number: int, counts: Counts) -> dict[str, str]:
    return {_FOOTER: json.dumps({"id": run, "shard": number} | asdict(counts))}


def finished(folder: Path, run: str, n_shards: int) -> dict[int, Counts]:
    """The shards whose footer says that they belong to this run."""
    found = {}
    for number in range(n_shards):
        with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            stored = json.loads(pq.read_metadata(shard_path(folder, number)).metadata[_FOOTER.encode()])
            if (stored.pop("id"), stored.pop("shard")) == (run, number):
                found[number] = Counts(**stored)
    return found


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with claim(
        folder,
        folder / SIDE_FOLDER / "lock",
        manifest_path(folder),
        "a scored corpus",
        lambda path: path.name == SIDE_FOLDER,
    ):
        _remove_temporaries(folder)
        try:
            yield
        finally:
            _remove_temporaries(folder)


def _remove_temporaries(folder: Path) -> None:
    """What killed writers left. One that is still alive loses its file, and so can't finish."""
    for file in [*folder.glob(".part-*.tmp"), *(folder / SIDE_FOLDER).rglob(".*.tmp")]:
        with suppress(OSError):
            file.unlink()
