"""The kept records, copied from the input as they stand there: a file for each input, in its format."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.filtering.rules import Cut
from logprobe.corpus.filtering.workspace import Workspace
from logprobe.corpus.manifest import Input, Piece
from logprobe.engine.protocol import ProgressCallback
from logprobe.io.names import without_query, without_secrets
from logprobe.io.options import ReadOptions
from logprobe.io.reader import records_from
from logprobe.io.record import Record
from logprobe.io.sources import check_unchanged
from logprobe.io.streams import is_seekable
from logprobe.io.writing.atomic import explain_write_errors
from logprobe.io.writing.copies import open_copy

_REMOVED = -1


@dataclass(frozen=True)
class _Stretch:
    """A whole input, or a piece of one whose copies can be joined end to end."""

    input: Input  # without its pieces
    piece: Piece
    name: Path
    is_whole: bool


@dataclass(frozen=True)
class _Task:
    number: int
    stretches: list[_Stretch]
    bands: np.ndarray  # of each of their records


@dataclass(frozen=True)
class _Copying:
    workspace: Workspace
    reading: ReadOptions
    bands: list[str]  # their folders

    def done(self, number: int) -> Path:
        return self.workspace.pieces / f"{number}.done"

    def piece(self, band: str, stretch: _Stretch) -> Path:
        return self.workspace.pieces / f"{band}-{stretch.piece.text_id}"


def copy_kept(
    cluster: Cluster,
    inputs: list[Input],
    reading: ReadOptions,
    blocks: Iterable[pd.DataFrame],
    cuts: list[Cut],
    workspace: Workspace,
    report: ProgressCallback,
) -> None:
    """With several bands each has a folder. An input from which a band has nothing gets no file there.

    How the work is divided depends on the run alone, so the bytes are the same on any number of workers.
    """
    bands = [cut.band for cut in cuts if cut.band]
    copying = _Copying(workspace, reading, bands if len(bands) > 1 else [""])
    band_of = np.array([bands.index(cut.band) if cut.band else _REMOVED for cut in cuts], np.int8)
    by_input = list(map(_stretches, inputs, _names(inputs)))
    by_shard: dict[int, list[_Stretch]] = {}
    for stretches in by_input:
        for stretch in stretches:
            by_shard.setdefault(stretch.piece.shard, []).append(stretch)

    workspace.kept.mkdir(exist_ok=True)
    workspace.pieces.mkdir(exist_ok=True)
    n_done = sum(copying.done(number).exists() for number in by_shard)
    tasks = (task for task in _tasks(by_shard, blocks, band_of) if not copying.done(task.number).exists())
    for _ in cluster.map(partial(_copy, copying), tasks):
        n_done += 1
        report(n_done, len(by_shard))
    list(cluster.map(partial(_join, copying), [stretches for stretches in by_input if len(stretches) > 1]))


def _stretches(each: Input, name: Path) -> list[_Stretch]:
    bare = replace(each, pieces=[])
    if len(each.pieces) < 2 or (is_seekable(each.layout) and not each.layout.in_batches):
        return [_Stretch(bare, piece, name, len(each.pieces) == 1) for piece in each.pieces]
    return [_Stretch(bare, each.pieces[0]._replace(n_records=each.n_records), name, True)]


def _tasks(by_shard: dict[int, list[_Stretch]], blocks: Iterable[pd.DataFrame], band_of: np.ndarray) -> Iterator[_Task]:
    """A record that was set aside has no row, and so no band."""
    coming = (documents for documents in blocks if len(documents))
    text_id = np.zeros(0, np.int64)
    band = np.zeros(0, np.int8)
    for number, stretches in by_shard.items():
        first = stretches[0].piece.text_id
        bands = np.full(sum(stretch.piece.n_records for stretch in stretches), _REMOVED, np.int8)
        while True:
            n_own = np.searchsorted(text_id, first + len(bands))
            bands[text_id[:n_own] - first] = band[:n_own]
            text_id = text_id[n_own:]
            band = band[n_own:]
            if len(text_id) or (documents := next(coming, None)) is None:
                break
            text_id = documents.text_id.to_numpy()
            band = band_of[documents.outcome]
        yield _Task(number, stretches, bands)


def _copy(copying: _Copying, task: _Task) -> None:
    """It gives the same files whoever runs it and however often. Each appears whole, and the mark comes last."""
    pieces = copying.workspace.pieces
    if not pieces.is_dir():
        raise LogprobeError(f"A worker doesn't see {pieces}. Choose a folder that all workers share.")
    with explain_write_errors(copying.workspace.kept):
        for stretch in task.stretches:
            start = stretch.piece.text_id - task.stretches[0].piece.text_id
            bands = task.bands[start : start + stretch.piece.n_records]
            if (bands != _REMOVED).any():
                with TemporaryDirectory(dir=pieces, suffix=".tmp") as temporary:
                    _write(copying, stretch, bands, Path(temporary))
                    _put_in_place(copying, stretch, Path(temporary))
        copying.done(task.number).touch()


def _write(copying: _Copying, stretch: _Stretch, bands: np.ndarray, folder: Path) -> None:
    source = stretch.input.source
    layout = stretch.input.layout
    from_piece = replace(layout, offset=stretch.piece.offset, line=stretch.piece.line)
    if not stretch.is_whole:  # the header is added when the pieces are joined
        layout = replace(layout, offset=0)
    n_read = 0
    with ExitStack() as stack, closing(records_from(source, from_piece, copying.reading)) as records:
        writers: dict[int, Callable[[Record], Any]] = {}
        for band, record in zip(bands.tolist(), records, strict=False):
            n_read += 1
            if band == _REMOVED:
                continue
            if band not in writers:
                path = folder / copying.bands[band] / stretch.name.name
                writers[band] = stack.enter_context(open_copy(source, layout, path))
            writers[band](record)
    check_unchanged(source)
    if n_read < len(bands):  # then scores and records are out of step
        raise LogprobeError(f"{source.name} no longer reads as it did. Score it again into a new folder.")


def _put_in_place(copying: _Copying, stretch: _Stretch, folder: Path) -> None:
    for band in copying.bands:
        for file in list((folder / band).glob("*")):
            target = copying.piece(band, stretch)
            if stretch.is_whole:
                target = copying.workspace.kept / band / stretch.name.with_name(file.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def _join(copying: _Copying, stretches: list[_Stretch]) -> None:
    origin = stretches[0].input
    for band in copying.bands:
        target = copying.workspace.kept / band / stretches[0].name
        pieces = [path for stretch in stretches if (path := copying.piece(band, stretch)).exists()]
        with explain_write_errors(target), TemporaryDirectory(dir=copying.workspace.pieces, suffix=".tmp") as temporary:
            if pieces and not target.exists():
                joined = Path(temporary, target.name)
                with open_copy(origin.source, origin.layout, joined):  # which writes the header
                    pass
                _append(pieces, joined)
                target.parent.mkdir(parents=True, exist_ok=True)
                joined.replace(target)
            for path in pieces:
                path.unlink(missing_ok=True)


def _append(pieces: list[Path], path: Path) -> None:
    with path.open("ab") as file:
        for piece in pieces:
            with piece.open("rb") as own:
                shutil.copyfileobj(own, file)
        file.flush()
        os.fsync(file.fileno())


def _names(inputs: list[Input]) -> list[Path]:
    """Each input's path from the folder that they all share."""
    urls = (without_secrets(without_query(each.source.url)).partition("::")[0].replace(os.sep, "/") for each in inputs)
    paths = [[part.rstrip(":") for part in url.split("/") if part.strip(".:")] for url in urls]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names: dict[Path, None] = {}
    for path in paths:
        name = Path(*path[shared:])
        if name in names:
            name = name.with_name(f"{len(names)}-{name.name}")
        names[name] = None
    return list(names)
