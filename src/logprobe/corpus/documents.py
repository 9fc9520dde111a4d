"""Until tests/test_properties.py uses `RecordParser`."""

from typing import Any

from logprobe.corpus.records import RecordParser
from logprobe.corpus.survey import find_columns
from logprobe.io.options import ReadOptions


def document_of(record: Any, layout: Any, field: Any, contexts: Any, reading: Any) -> Any:
    return RecordParser(layout, field, contexts, reading).parse(record)


def field_in(layout: Any, records: Any, column: str, name: str) -> Any:
    from logprobe.io.sources import Source

    return find_columns(Source(name, name, 0, None), layout, records, (column,))[0]


def reading_of(column: str, **options: Any) -> Any:
    return ReadOptions(named=(column,), may_be_plain=True, **options)
