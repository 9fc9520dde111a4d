"""The rows of Arrow's own files: Feather, and the streams that a Hugging Face data set is saved as."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from logprobe.core.errors import first_line
from logprobe.io.formats.batches import CHECK_IT, UNREADABLE, Batches, records_in, rows_at_once, sound_runs
from logprobe.io.options import ReadOptions
from logprobe.io.record import Damage, Layout, Records
from logprobe.io.sources import Source, open_source
from logprobe.io.streams import unpack_whole

FILE_MARK = b"ARROW1\0\0"
STREAM_MARK = b"\xff\xff\xff\xff"


def schema_of(source: Source) -> pa.Schema:
    try:
        with arrow_file(source) as file:
            return file.schema
    except UNREADABLE:
        return pa.schema([])


@contextmanager
def arrow_file(source: Source) -> Iterator[Any]:
    """A RecordBatchFileReader or a RecordBatchStreamReader, as the file begins."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with open_source(unpack_whole(source)) as file:
        has_index = file.read(len(FILE_MARK)) == FILE_MARK
        file.seek(0)
        if has_index:
            yield pa.ipc.open_file(file, options=options)
        else:
            yield pa.ipc.open_stream(file, options=options)


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    return records_in(batches_of(source, layout.offset))


def batches_of(source: Source, offset: int = 0) -> Batches:
    """From row `offset` on. One stored batch is held at a time, and damage costs the rest of the file."""
    start = 0
    try:
        with arrow_file(source) as file:
            for stored in _stored_batches(file):
                if start + len(stored) > offset:
                    yield from _in_slices(stored, start, max(0, offset - start))
                start += len(stored)
    except MemoryError:  # Arrow's is one of its own errors too
        raise
    except UNREADABLE as error:
        yield start, Damage(f"the Arrow file is cut off or damaged ({first_line(error)})", CHECK_IT)


def _stored_batches(file: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(file, pa.ipc.RecordBatchFileReader):
        return map(file.get_batch, range(file.num_record_batches))
    return iter(file)


def _in_slices(stored: pa.RecordBatch, start: int, skip: int) -> Batches:
    """Arrow trusts a file's offsets, so they are checked before anything follows them."""
    try:
        stored.validate(full=True)
        is_sound = True
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise
        is_sound = False
    size = rows_at_once(stored.get_total_buffer_size() // len(stored)) if len(stored) else 1
    for first in range(skip, len(stored), size):
        if is_sound:
            yield start + first, stored.slice(first, size)
        else:
            yield from sound_runs(stored.slice(first, size), start + first)
