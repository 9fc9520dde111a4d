"""A finished run, and its columns by the names that a user gives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from logprobe.core.errors import LogprobeError, first_line
from logprobe.corpus.folder import Counts, finished, shard_path
from logprobe.corpus.manifest import Manifest, read_manifest
from logprobe.inputs.conversations import ChatColumns
from logprobe.io.columns import find_column, find_field

Column = tuple[str, ...]  # as it is stored, and the keys of any field inside


@dataclass(frozen=True)
class Scored:
    folder: Path
    manifest: Manifest
    n_shards: int
    counts: Counts

    def column(self, name: str, option: str) -> Column:
        """One with a single value for each document. It may be a field inside another, as in meta.language."""
        with readable(shard_path(self.folder, 0)) as file:
            schema = file.schema_arrow
        first, *keys = find_field(schema.names, name, str(self.folder))
        path = [first]
        kind = schema.field(first).type
        for key in keys:
            if not pa.types.is_struct(kind):
                raise LogprobeError(f"The column {'.'.join(path)!r} has no fields. Give {option}={first} alone.")
            path.append(find_column(kind.names, key, ".".join(path)))
            kind = kind.field(path[-1]).type
        if pa.types.is_nested(kind):
            inside = f", such as {'.'.join([*path, kind.names[0]])}" if pa.types.is_struct(kind) else ""
            raise LogprobeError(f"{option} must name one value for a document{inside}, and {name!r} holds several.")
        return tuple(path)

    def scored_columns(self) -> list[Column]:
        """All that the model saw of a document: its text first, and then its context."""
        manifest = self.manifest
        names = manifest.schema.names
        columns: list[Column] = [(manifest.column,)]
        columns += [find_field(names, name, str(self.folder)) for name in manifest.reading.named[1:]]
        if manifest.settings.get("chat"):
            columns += [(name,) for name in ChatColumns.among(names, [manifest.column], []).names]
        return columns


def open_scored(folder: Path) -> Scored:
    manifest = read_manifest(folder)
    n_shards = len(manifest.shards())
    done = finished(folder, manifest.id, n_shards)
    if len(done) < n_shards:
        raise LogprobeError(
            f"{folder} has {len(done):,} of its {n_shards:,} shards. Run `logprobe corpus` again to finish it."
        )
    return Scored(folder, manifest, n_shards, sum(done.values(), Counts()))


@contextmanager
def readable(path: Path) -> Iterator[pq.ParquetFile]:
    if not path.exists():
        raise LogprobeError(f"{path} is not there. Every worker must see the scored corpus at the same path.")
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise LogprobeError(
            f"{path} is damaged ({first_line(error)}). Run `logprobe corpus` again to mend it."
        ) from error


def values_in(table: pa.Table, column: Column) -> pa.ChunkedArray:
    """As deep as its keys lead through objects."""
    values = table[column[0]]
    for key in column[1:]:
        if not pa.types.is_struct(values.type) or key not in values.type.names:
            break
        values = pc.struct_field(values, values.type.get_field_index(key))
    return values
