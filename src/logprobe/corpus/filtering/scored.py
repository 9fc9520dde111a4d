"""A finished run, read a shard at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from logprobe.corpus.filtering.rules import Rules
from logprobe.corpus.folder import Counts, finished, shard_path
from logprobe.corpus.manifest import Manifest, read_manifest
from logprobe.errors import LogprobeError, first_line
from logprobe.files.columns import find_column
from logprobe.ragged import Ints

_NO_GROUP = "(missing)"


@dataclass(frozen=True)
class Scored:
    folder: Path
    manifest: Manifest
    n_shards: int
    counts: Counts

    def documents(self, rules: Rules) -> Iterator[pd.DataFrame]:
        """What the rules look at, in the order of the input. `draw` puts documents in a fixed random order."""
        ours = ["text_id", "n_words", "n_scored", "logprob", "repetition", rules.measure]
        stored = [self.manifest.columns[name] for name in ours]
        path = self._path_to(rules.within) if rules.within else []
        for number in range(self.n_shards):
            with readable(shard_path(self.folder, number)) as file:
                table = file.read(list(dict.fromkeys(stored + path[:1])))
            frame = table.select(stored).rename_columns([*ours[:-1], "value"]).to_pandas()
            yield frame.assign(
                shard=number,
                has_value=frame.value.notna(),
                group=_groups(table, path) if path else "all",
                draw=_shuffled(frame.text_id.to_numpy()),
            )

    def _path_to(self, name: str) -> list[str]:
        """A column, or a field inside one, as in meta.language."""
        fields = {field.name: field.type for field in self.manifest.schema} | {
            self.manifest.columns["file"]: pa.string()
        }
        path: list[str] = []
        for part in [name] if name in fields else name.split("."):
            if not fields:
                raise LogprobeError(f"The column {'.'.join(path)!r} has no fields. Give --within that name alone.")
            path.append(find_column(fields, part, ".".join(path) or str(self.folder)))
            kind = fields[path[-1]]
            fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
        if pa.types.is_nested(kind):
            inside = f", such as {'.'.join([*path, next(iter(fields))])}" if fields else ""
            raise LogprobeError(f"{name!r} holds several values for a document. Give --within a single one{inside}.")
        return path


def open_scored(folder: Path) -> Scored:
    manifest = read_manifest(folder)
    n_shards = len(manifest.shards())
    done = finished(folder, manifest.id, n_shards, tokens=False)
    if len(done) < n_shards:
        raise LogprobeError(
            f"{folder} has {len(done):,} of its {n_shards:,} shards. Run `logprobe corpus` again to finish it."
        )
    return Scored(folder, manifest, n_shards, sum(done.values(), Counts()))


@contextmanager
def readable(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise LogprobeError(
            f"{path} is damaged ({first_line(error)}). Delete it, and run `logprobe corpus` again."
        ) from error


def _groups(table: pa.Table, path: list[str]) -> pd.Series:
    column = table[path[0]]
    for name in path[1:]:
        column = pc.struct_field(column, column.type.get_field_index(name))
    try:
        return column.cast(pa.string()).fill_null(_NO_GROUP).to_pandas()
    except pa.ArrowException as error:
        raise LogprobeError(f"The values of {'.'.join(path)!r} are not names. Give --within another column.") from error


def _shuffled(numbers: Ints) -> np.ndarray:
    """The finaliser of SplitMix64, which is one to one."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
