"""One Arrow type for each of the user's columns, whatever the records and files hold.

Where they disagree the column is text: strings as they are, and anything else as JSON.
"""

import datetime
import json
from collections import defaultdict
from typing import Any

import pyarrow as pa

_SIMPLE = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
_SIMPLE |= {datetime.date: pa.date32(), datetime.datetime: pa.timestamp("us")}  # of workbooks
_DEEPEST, _WIDEST = 6, 200  # an object that is deeper, or has more distinct keys, is data and not a set of columns

Types = dict[str, pa.DataType]


def shape_of(value: Any, depth: int = 0) -> Any:
    """Return a JSON value without its content. That is far cheaper than an Arrow type, and most records repeat one."""
    kind = type(value)
    if kind is dict and depth < _DEEPEST:
        return tuple([(key, shape_of(item, depth + 1)) for key, item in value.items()])
    if kind is list and depth < _DEEPEST:
        return tuple(dict.fromkeys([(None, shape_of(item, depth + 1)) for item in value])) or list
    return str if kind in (dict, list) or (kind is int and not -(2**63) <= value < 2**63) else kind


def field_types(shape: Any) -> Types:
    """Return the types of an object's fields, from its shape."""
    return {key: _type_of(item) for key, item in shape}


def merge_types(types: Types, more: Types) -> None:
    """Widen `types` so that they hold `more` too."""
    types.update({name: _common_type(types.get(name, pa.null()), kind) for name, kind in more.items()})


def storable_type(kind: pa.DataType) -> pa.DataType:
    """Return the plain form of a type, which Parquet can hold and every reader knows."""
    if pa.types.is_dictionary(kind):
        return storable_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: storable_type(field.type) for field in kind}) if len(kind) else pa.string()
    if _is_list(kind):
        return pa.list_(storable_type(kind.value_type))
    return pa.string() if kind in (pa.large_string(), pa.string_view()) else kind


def columns_of_rows(rows: list[dict[str, Any]], schema: pa.Schema) -> dict[str, pa.Array]:
    """Return those of the schema's columns that some row has. Python spends no time on a cell that is absent."""
    types = dict(zip(schema.names, schema.types, strict=True))
    cells: dict[str, list[Any]] = defaultdict(lambda: [None] * len(rows))
    for i, row in enumerate(rows):
        for name, value in row.items():
            if name in types:
                cells[name][i] = _convert_value(value, types[name])
    return {name: pa.array(values, types[name]) for name, values in cells.items()}


def convert_column(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if storable_type(column.type) == kind and "struct<>" not in str(column.type):
        return column.cast(kind)
    return pa.array([_convert_value(value, kind) for value in column.to_pylist()], kind)


def _type_of(shape: Any) -> pa.DataType:
    if shape is list:
        return pa.list_(pa.null())
    if not isinstance(shape, tuple):
        return _SIMPLE.get(shape, pa.string())
    if not shape or shape[0][0] is not None:
        return pa.struct(field_types(shape)) if len(shape) <= _WIDEST else pa.string()
    kind = pa.null()
    for _, item in shape:
        kind = _common_type(kind, _type_of(item))
    return pa.list_(kind)


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        merge_types(fields, {field.name: field.type for field in second})
        return pa.struct(fields) if len(fields) <= _WIDEST else pa.string()
    if _is_list(first) and _is_list(second):
        return pa.list_(_common_type(first.value_type, second.value_type))
    if pa.types.is_integer(first) and pa.types.is_integer(second):
        return pa.string() if pa.uint64() in (first, second) else pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (first, second)):
        return pa.float64()
    return pa.string()


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _convert_value(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        is_json = isinstance(value, dict | list | int | float)
        return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    if pa.types.is_struct(kind):
        return {field.name: _convert_value(value.get(field.name), field.type) for field in kind}
    if _is_list(kind):
        return [_convert_value(item, kind.value_type) for item in value]
    return float(value) if pa.types.is_floating(kind) else value
