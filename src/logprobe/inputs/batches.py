"""An input that needn't fit in memory, as batches of documents. What it means is decided once, for all batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, gathering_notes, warn
from logprobe.inputs.arrangement import Arrangement, Texts, arrange, arrange_for, scored_columns
from logprobe.inputs.cells import FIRST_CELLS, CellNotes
from logprobe.inputs.conversations import check_has_turns
from logprobe.inputs.documents import Documents, check_slips, input_settings, make_batch, make_documents
from logprobe.inputs.options import ColumnOptions
from logprobe.inputs.read import arrange_table, named_columns, read_texts
from logprobe.io.columns import find_column
from logprobe.io.options import ReadOptions
from logprobe.io.table import Table, concatenate
from logprobe.io.tables import Parts, read_parts, table_of_rows

BATCH_BYTES = 500_000
_SAMPLE_BYTES = 4_000_000  # of a file. A smaller one is its own sample.
_SAMPLE_RUN = 8  # neighbouring rows are sampled together, so that the versions of an item can be compared
_MOST_STREAMED = 1000  # texts in a batch, so that an endless stream of short ones yields soon


@dataclass(frozen=True)
class Batches:
    """An input that has been read through and checked. Iterating reads it again, and yields its `Documents`."""

    sample: Texts  # rows from all over the input, with their roles decided. With one batch, it is all of them.
    n_batches: int
    n_texts: int  # or 0 if they have not been counted
    read_again: Callable[[], Iterator[Documents]]

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[Documents]:
        return self.read_again()


def read_batches(
    source: Any,
    columns: ColumnOptions,
    reading: ReadOptions,
    context: str | None = None,
    joiner: str | None = None,
    batch_bytes: int | None = BATCH_BYTES,
    scan: bool = True,
) -> Batches:
    """Read what `logprobe.read` reads, in batches. Every error and note about the input comes before this returns.

    A first reading draws a sample, which decides the roles of the columns and is checked for patterns of slips. A
    second scans each batch for bad cells. The input is one batch if it can't be read again, if its rows are joined or
    have regions, or if `batch_bytes` is None.

    A caller that gathers all the texts before its work, and has no use for their regions, can do without the `scan`.
    """
    is_whole = columns.group or columns.order or columns.position or (columns.region_marker and scan)
    parts = None
    if batch_bytes and not is_whole and columns.transcript is None:
        parts = read_parts(source, reading.replace(named=named_columns(columns)), batch_bytes)
    if parts is None:
        return _one_batch(read_texts(source, columns, reading), context, joiner)

    table, n_parts, missing = _draw_sample(parts)
    sample = arrange_table(table, columns, reading.as_typed)
    for note in missing.notes(scored_columns(*sample.given)):
        warn(note)
    if n_parts == 1:
        return _one_batch(Texts(sample), context, joiner)
    sample, context = arrange_for(sample, "texts", context, reading.as_typed)
    check_slips(make_batch(sample, context, joiner, reading.as_typed), context, "texts")

    def read_again() -> Iterator[Documents]:
        first_id = 0
        for table in _without_notes(iter(parts)):
            documents = make_batch(arrange(table, sample.given[1], sample), context, joiner, reading.as_typed, first_id)
            first_id += documents.n_texts
            yield replace(documents, settings=documents.settings | input_settings(sample))

    n_texts = sum(documents.n_texts for documents in read_again()) if scan else 0
    if scan and sample.conversations is not None:
        check_has_turns(each for documents in read_again() for each in documents.conversations or ())
    return Batches(Texts(sample), n_parts, n_texts, read_again)


def stream_batches(
    items: Iterable[Any],
    columns: ColumnOptions,
    context: str | None = None,
    joiner: str | None = None,
    as_typed: bool = False,
    batch_size: int | None = None,
    max_characters: int = BATCH_BYTES,
) -> Iterator[Documents]:
    """Yield texts, conversations, ids or rows in batches, as they come. The first batch decides what they mean.

    Without a `batch_size`, a batch ends when it has `max_characters`.
    """
    batches = _group(items, batch_size, max_characters)
    if (batch := next(batches, None)) is None:
        return
    sample = None
    if isinstance(batch[0], Mapping):
        table = table_of_rows(list(map(dict, batch)), named_columns(columns))
        sample, context = arrange_for(arrange_table(table, columns, as_typed), "texts", context, as_typed)
    elif named_columns(columns):
        wording = "column= and the like are for rows, and these are texts. Leave them out."
        raise LogprobeError(wording, kind="conflicting options", option="column")
    first = make_batch(sample or batch, context, joiner, as_typed)
    check_slips(first, context, "texts")
    check_has_turns(first.conversations or [])
    yield first

    n_items = len(batch)
    n_texts = first.n_texts
    for batch in batches:
        given = batch if sample is None else _arrange_rows(batch, sample, n_items)
        documents = make_batch(given, context, joiner, as_typed, n_texts, like=first)
        n_items += len(batch)
        n_texts += documents.n_texts
        yield documents


def _one_batch(texts: Texts, context: str | None, joiner: str | None) -> Batches:
    documents = make_documents(texts, context, joiner)
    return Batches(texts, 1, documents.n_texts, lambda: iter([documents]))


def _draw_sample(parts: Parts) -> tuple[Table, int, CellNotes]:
    """Read all parts, and return a sample of their rows, how many parts there are, and their missing cells.

    The sample is runs of rows at an even spacing, which doubles whenever they would take too much room. It also has
    the first filled cells of each column, since those show what the column holds.
    """
    kept: list[tuple[Table, Ints]] = []  # some rows, and the number of each row's run
    n_filled: Counter[Any] = Counter()
    missing = CellNotes()
    n_rows = n_parts = 0
    spacing = 1
    for table in parts:
        run = (n_rows + np.arange(len(table.frame))) // _SAMPLE_RUN
        for name, cells in table.frame.items():
            if n_filled[name] < FIRST_CELLS:
                rows = np.flatnonzero(cells.notna())[: FIRST_CELLS - n_filled[name]]
                run[rows] = 0
                n_filled[name] += len(rows)
        if n_parts * parts.part_bytes > spacing * _SAMPLE_BYTES:
            spacing *= 2
            kept = [thinned for each in kept for thinned in _thin(*each, spacing)]
        kept += _thin(table, run, spacing)
        missing.add_table(table)
        n_rows += len(run)
        n_parts += 1
    return concatenate([parts.conform(table) for table, _ in kept]), n_parts, missing


def _thin(table: Table, run: Ints, spacing: int) -> list[tuple[Table, Ints]]:
    rows = np.flatnonzero(run % spacing == 0)
    if len(rows) == len(run):
        return [(table, run)]
    return [(table.take(rows), run[rows])] if len(rows) else []


def _without_notes(tables: Iterator[Table]) -> Iterator[Table]:
    """Read the tables without the notes that the first reading has given."""
    while True:
        with gathering_notes():
            table = next(tables, None)
        if table is None:
            return
        yield table


def _group(items: Iterable[Any], size: int | None, max_characters: int) -> Iterator[list[Any]]:
    batch = []
    n_characters = 0
    for item in items:
        batch.append(item)
        n_characters += len(str(item))
        if len(batch) == (size or _MOST_STREAMED) or (size is None and n_characters >= max_characters):
            yield batch
            batch = []
            n_characters = 0
    if batch:
        yield batch


def _arrange_rows(rows: list[Any], sample: Arrangement, n_before: int) -> Arrangement:
    """Arrange later rows of a stream like its first. They may lack a context column that the user didn't name."""
    roles = sample.given[1]
    named = (*roles.column, *roles.context_column, *roles.template_names)
    table = table_of_rows(list(map(dict, rows)), named, n_before)
    optional = roles.context_column if "context_column" in roles.inferred else []
    for name in [*roles.column, *roles.context_column]:
        if name not in optional:
            find_column(table.frame.columns, name, table.name)
    frame = table.frame.assign(**{name: None for name in optional if name not in table.frame})
    return arrange(replace(table, frame=frame), roles, sample)
