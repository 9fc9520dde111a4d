"""The earlier way to read in parts."""

from collections.abc import Iterator

from logprobe.io.options import ReadOptions
from logprobe.io.sources import file_or_pipe
from logprobe.io.table import Table
from logprobe.io.tables import Parts


def read_parts(paths: list[str], reading: ReadOptions, part_bytes: int) -> Iterator[Table]:
    return iter(Parts(list(map(file_or_pipe, paths)), reading, part_bytes))
