"""The earlier way to read in parts."""

from collections.abc import Iterator

from logprobe.io.options import ReadOptions
from logprobe.io.sources import resolve_source
from logprobe.io.table import Table
from logprobe.io.tables import Parts


def read_parts(paths: list[str], reading: ReadOptions, part_bytes: int) -> Iterator[Table]:
    return iter(Parts(list(map(resolve_source, paths)), reading, part_bytes))
