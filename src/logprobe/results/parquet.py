"""Frames to Parquet and back, including the columns of a user's table that Arrow has no type for."""

import json
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.results.values import plain_values
from logprobe.text.files.table import column_of

_JSON_COLUMNS = b"logprobe.json_columns"


def write_parquet(frame: pd.DataFrame, file: BinaryIO, keep_index: bool) -> None:
    """A column that mixes types, or holds objects, is stored as JSON text and named in the file's metadata."""
    frame = frame.rename(columns=str)
    mixed = [name for name, column in frame.items() if column.dtype == object and not _fits_arrow(column)]
    for name in mixed:
        frame[name] = [
            None if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in plain_values(frame[name])
        ]
    table = pa.Table.from_pandas(frame, preserve_index=None if keep_index else False)
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | {_JSON_COLUMNS: json.dumps(mixed)}), file)


def read_parquet(path: Path) -> pd.DataFrame:
    table = pq.read_table(path)
    frame = table.to_pandas(integer_object_nulls=True)
    for name in json.loads((table.schema.metadata or {}).get(_JSON_COLUMNS, "[]")):
        values = [None if cell is None else json.loads(cell) for cell in table[name].to_pylist()]
        frame[name] = column_of(values, str(path)).set_axis(frame.index)
    return frame


def _fits_arrow(column: pd.Series) -> bool:
    try:
        return "struct<>" not in str(pa.array(column, from_pandas=True).type)  # Parquet has no empty struct
    except (pa.ArrowException, OverflowError):
        return False
