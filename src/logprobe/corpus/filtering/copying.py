"""The kept records, copied from the input as they stand there: a file for each input, in its format."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.corpus.changes import changed_content
from logprobe.corpus.files import parquet
from logprobe.corpus.files.chunks import first_bytes
from logprobe.corpus.files.reader import records_of
from logprobe.corpus.files.record import Reading, Record
from logprobe.corpus.files.sources import check_unchanged, is_local, opened, path_in, sha256_of, source_at
from logprobe.corpus.filtering.rules import Cut
from logprobe.corpus.filtering.scored import Scored
from logprobe.corpus.manifest import Input
from logprobe.errors import LogprobeError
from logprobe.files.writing.atomic import replacing_folder
from logprobe.text.files.compression import coded

_ROW_GROUP_BYTES = 32_000_000


def current_inputs(scored: Scored) -> list[Input]:
    """The inputs where they are now. They must hold what was scored."""
    pairs = []
    for each in scored.manifest.inputs:
        url = next((url for url in each.places(scored.folder) if is_local(url) and os.path.exists(url)), None)
        pairs.append((each, source_at(url or each.source.url, url or each.source.url)))
    if changes := changed_content(pairs, lambda sources: {source.url: sha256_of(source) for source in sources}):
        raise LogprobeError(
            f"The input is not what was scored: {changes[0]}. Put it back, or score it again into a new folder."
        )
    return [replace(each, source=source) for each, source in pairs]


def copy_kept(
    inputs: list[Input],
    reading: Reading,
    shards: Iterable[pd.DataFrame],
    cuts: list[Cut],
    folder: Path,
    progress: Callable[[int, int], None],
) -> None:
    """With several bands each has a folder. An input from which a band has nothing gets no file there."""
    bands, several = _bands(shards, cuts), sum(cut.band is not None for cut in cuts) > 1
    with replacing_folder(folder, ours=set()) as temporary:
        for i, (each, name) in enumerate(zip(inputs, _names(inputs), strict=True)):
            with ExitStack() as stack:
                writers: dict[str, Callable[[Record], Any]] = {}
                n_left = sum(piece.n_records for piece in each.pieces)
                for record in records_of(each.source, each.layout, reading):
                    n_left -= 1
                    if (band := next(bands)) is None:
                        continue
                    if band not in writers:
                        writers[band] = _writer(stack, temporary / (band if several else "") / name, each)
                    writers[band](record)
            check_unchanged(each.source)
            if n_left:  # then scores and records are out of step
                raise LogprobeError(f"{each.source.name} no longer reads as it did. Score it again into a new folder.")
            progress(i + 1, len(inputs))


def _bands(shards: Iterable[pd.DataFrame], cuts: list[Cut]) -> Iterator[str | None]:
    """The band of every record in turn. One that was set aside has no row, and so no band."""
    at = 0
    for documents in shards:
        for text_id, outcome in zip(documents.text_id.tolist(), documents.outcome.tolist(), strict=True):
            yield from repeat(None, text_id - at)
            yield cuts[outcome].band
            at = text_id + 1
    yield from repeat(None)


def _names(inputs: list[Input]) -> list[Path]:
    """Each input's path from the folder that they all share."""
    urls = (path_in(each.source.url).partition("::")[0].replace(os.sep, "/") for each in inputs)
    paths = [[part.rstrip(":") for part in url.split("/") if part.strip(".:")] for url in urls]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names: dict[Path, None] = {}
    for path in paths:
        name = Path(*path[shared:])
        names[name.with_name(f"{len(names)}-{name.name}") if name in names else name] = None
    return list(names)


def _writer(stack: ExitStack, path: Path, each: Input) -> Callable[[Record], Any]:
    path.parent.mkdir(parents=True, exist_ok=True)
    stack.callback(_sync, path)
    file, layout = stack.enter_context(path.open("xb")), each.layout
    if layout.format == "parquet":
        with opened(each.source) as original:
            rows = _Rows(stack.enter_context(_parquet_writer(file, parquet.parquet_file(original))))
        stack.callback(rows.flush)
        return rows.add
    stream = stack.enter_context(coded(file, layout.compression, "wb"))
    stream.write(first_bytes(each.source, layout.compression, layout.offset))  # any byte-order mark, title and header
    return lambda record: stream.write(record.raw)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _parquet_writer(file: Any, original: Any) -> Any:
    codec = original.metadata.row_group(0).column(0).compression.lower()
    known = codec in ("snappy", "gzip", "brotli", "zstd", "lz4")
    return pq.ParquetWriter(file, original.schema_arrow, compression=codec if known else "none")


class _Rows:
    """Gathers rows of Parquet into row groups."""

    def __init__(self, writer: Any) -> None:
        self._writer, self._size = writer, 0
        self._batch: Any = None
        self._places: list[int] = []
        self._taken: list[pa.RecordBatch] = []

    def add(self, record: Record) -> None:
        batch, place = record.cells
        if batch is not self._batch:
            self._take()
            if self._size > _ROW_GROUP_BYTES:
                self.flush()
        self._batch = batch
        self._places.append(place)

    def flush(self) -> None:
        self._take()
        if self._taken:
            self._writer.write_table(pa.Table.from_batches(self._taken))
        self._taken, self._size = [], 0

    def _take(self) -> None:
        if self._places:
            self._taken.append(parquet.rows_at(self._batch, self._places))
            self._places, self._size = [], self._size + self._taken[-1].nbytes
