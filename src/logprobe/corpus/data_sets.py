"""A Hugging Face data set as a corpus. Workers and `filter` need a file, so the run keeps a copy."""

import hashlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import LogprobeError, first_line
from logprobe.corpus.changes import refuse
from logprobe.corpus.manifest import manifest_path
from logprobe.io.names import SIDE_FOLDER
from logprobe.io.sources import Source, source_at
from logprobe.io.writing.atomic import replacing_file

_NAME = "dataset.parquet"
_DIGEST = "logprobe.content"
_ROWS_AT_ONCE = 1000


def is_data_set(inputs: Any) -> bool:
    if isinstance(inputs, dict) and hasattr(inputs, "with_format"):
        raise LogprobeError(f"That data set has the splits {', '.join(map(str, inputs))}. Give one of them.")
    return hasattr(inputs, "with_format") and hasattr(inputs, "iter")


def copy_of(data_set: Any, folder: Path) -> Source:
    """With its selection and order. For a run that resumes, the data set must be what was copied."""
    path = folder.resolve() / SIDE_FOLDER / _NAME
    digest = hashlib.sha256()

    def tables() -> Iterator[pa.Table]:
        for table in data_set.with_format("arrow").iter(_ROWS_AT_ONCE):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
            yield table

    if not manifest_path(folder).exists():
        parts = tables()
        if (first := next(parts, None)) is None:
            raise LogprobeError("The data set is empty. Give one that holds documents.")
        with replacing_file(path) as temporary, pq.ParquetWriter(temporary, first.schema, compression="zstd") as writer:
            for table in chain([first], parts):
                writer.write_table(_as(table, first.schema))
            writer.add_key_value_metadata({_DIGEST: digest.hexdigest()})
    elif not path.exists():
        refuse(folder, ["its input was no data set"])
    elif sum(map(len, tables())) != (stored := pq.read_metadata(path)).num_rows:
        refuse(folder, [f"the data set had {stored.num_rows:,} rows"])
    elif stored.metadata[_DIGEST.encode()].decode() != digest.hexdigest():
        refuse(folder, ["the content of the data set has changed"])
    return source_at(str(path), _NAME)


def _as(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """A streaming data set may guess its types anew for each batch."""
    try:
        return table.cast(schema)
    except (ValueError, pa.ArrowException) as error:
        raise LogprobeError(
            f"The data set's columns change on the way ({first_line(error)}). Give it features."
        ) from error
