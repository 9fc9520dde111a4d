"""Copy the kept records from the input as they stand there: a file for each input, in its format."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.manifest import Input, Piece
from logprobe.io.names import without_query, without_secrets
from logprobe.io.options import ReadOptions
from logprobe.io.reader import records_from
from logprobe.io.record import Layout, Record
from logprobe.io.sources import Source, check_unchanged
from logprobe.io.streams import is_seekable
from logprobe.io.writing.atomic import explain_write_errors
from logprobe.io.writing.copies import open_copy

FindOutcomes = Callable[[int, int], np.ndarray]  # takes the text_id of a first record, and a number of records


@dataclass(frozen=True)
class _Span:
    """Records that one worker copies: a whole input, or a piece of one whose copies can be joined end to end."""

    source: Source
    layout: Layout
    piece: Piece
    name: Path  # of the input's copy
    is_whole: bool


_Task = list[tuple[_Span, np.ndarray]]  # the spans that begin in one shard, each with the outcomes of its records


@dataclass(frozen=True)
class RecordCopier:
    """Writes the kept records into `kept`. With several bands, each has a folder there.

    How the work is divided depends on the run alone, so the bytes are the same on any number of workers.
    """

    kept: Path
    pieces: Path  # for copies that are yet to be joined, and for the marks of finished tasks
    reading: ReadOptions
    folders: dict[int, str]  # inside `kept`, for each outcome that keeps a document

    def copy_all(self, cluster: Cluster, inputs: list[Input], outcomes_of: FindOutcomes) -> None:
        """Do the tasks that aren't marked as finished. An input from which a band has nothing gets no file there."""
        by_input = list(map(_split_input, inputs, _name_copies(inputs)))
        all_spans = (span for spans in by_input for span in spans)
        by_shard = [list(spans) for _, spans in groupby(all_spans, lambda span: span.piece.shard)]
        self.kept.mkdir(exist_ok=True)
        self.pieces.mkdir(exist_ok=True)
        missing = [spans for spans in by_shard if not self._mark(spans[0]).exists()]

        def tasks() -> Iterator[_Task]:
            for spans in missing:  # One query serves all the files of a shard, which may be thousands.
                ends = np.cumsum([span.piece.n_records for span in spans])
                outcomes = outcomes_of(spans[0].piece.text_id, int(ends[-1]))
                yield list(zip(spans, np.split(outcomes, ends[:-1]), strict=True))

        for _ in cluster.map_with_bar("Copying", self._copy, tasks(), len(missing)):
            pass  # A list would hold the outcomes of every record.
        list(cluster.map(self._join, [spans for spans in by_input if len(spans) > 1]))

    def _mark(self, span: _Span) -> Path:
        return self.pieces / f"{span.piece.shard}.done"

    def _piece_path(self, folder: str, span: _Span) -> Path:
        return self.pieces / f"{folder}-{span.piece.text_id}"

    def _copy(self, task: _Task) -> None:
        """Copy a task's kept records, and then mark it as finished. Doing it again gives the same files, each whole."""
        if not self.pieces.is_dir():
            wording = "A worker doesn't see {folder}. Choose a folder that all workers share."
            raise LogprobeError(wording, kind="folder not shared", folder=self.pieces)
        with explain_write_errors(self.kept):
            for span, outcomes in task:
                if outcomes.max() >= min(self.folders):
                    with TemporaryDirectory(dir=self.pieces, suffix=".tmp") as scratch:
                        self._write(span, outcomes, Path(scratch))
                        self._put_in_place(span, Path(scratch))
            self._mark(task[0][0]).touch()

    def _write(self, span: _Span, outcomes: np.ndarray, scratch: Path) -> None:
        start = replace(span.layout, offset=span.piece.offset, line=span.piece.line)
        layout = span.layout if span.is_whole else replace(span.layout, offset=0)  # the header comes with the joining
        n_read = 0
        with ExitStack() as stack, closing(records_from(span.source, start, self.reading)) as records:
            writers: dict[str, Callable[[Record], Any]] = {}
            for outcome, record in zip(outcomes.tolist(), records, strict=False):
                n_read += 1
                if (folder := self.folders.get(outcome)) is None:
                    continue
                if folder not in writers:
                    path = scratch / folder / span.name.name
                    writers[folder] = stack.enter_context(open_copy(span.source, layout, path))
                writers[folder](record)
        check_unchanged(span.source)
        if n_read < len(outcomes):  # then scores and records are out of step
            wording = "{name} no longer reads as it did. Score it again into a new folder."
            raise LogprobeError(wording, kind="input changed", name=span.source.name)

    def _put_in_place(self, span: _Span, scratch: Path) -> None:
        for folder in self.folders.values():
            for file in list((scratch / folder).glob("*")):
                whole = self.kept / folder / span.name.with_name(file.name)
                target = whole if span.is_whole else self._piece_path(folder, span)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def _join(self, spans: list[_Span]) -> None:
        """Join the copies of one input's pieces, after its header."""
        for folder in self.folders.values():
            target = self.kept / folder / spans[0].name
            paths = [path for span in spans if (path := self._piece_path(folder, span)).exists()]
            with explain_write_errors(target), TemporaryDirectory(dir=self.pieces, suffix=".tmp") as scratch:
                if paths and not target.exists():
                    joined = Path(scratch, target.name)
                    with open_copy(spans[0].source, spans[0].layout, joined):  # which writes the header
                        pass
                    _append_files(paths, joined)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    joined.replace(target)
                for path in paths:
                    path.unlink(missing_ok=True)


def _split_input(each: Input, name: Path) -> list[_Span]:
    pieces = each.pieces
    if len(pieces) > 1 and (each.layout.in_batches or not is_seekable(each.layout)):
        pieces = [pieces[0]._replace(n_records=each.n_records)]
    return [_Span(each.source, each.layout, piece, name, is_whole=len(pieces) == 1) for piece in pieces]


def _append_files(paths: list[Path], target: Path) -> None:
    with target.open("ab") as file:
        for path in paths:
            with path.open("rb") as piece:
                shutil.copyfileobj(piece, file)
        file.flush()
        os.fsync(file.fileno())


def _name_copies(inputs: list[Input]) -> list[Path]:
    """Return each input's path from the folder that they all share."""
    urls = (without_secrets(without_query(each.source.url)).partition("::")[0].replace(os.sep, "/") for each in inputs)
    paths = [[part.rstrip(":") for part in url.split("/") if part.strip(".:")] for url in urls]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    n_shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names: dict[Path, None] = {}
    for path in paths:
        name = Path(*path[n_shared:])
        if name in names:
            name = name.with_name(f"{len(names)}-{name.name}")
        names[name] = None
    return list(names)
