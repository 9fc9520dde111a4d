"""A file in one of the field's formats, as a table."""

import re
from collections.abc import Callable

from logprobe.core.errors import warn
from logprobe.io.field import chat, conll, ibex, linger, recognising, syntaxgym, textgrid
from logprobe.io.options import ReadOptions
from logprobe.io.reader import field_layout, whole_text
from logprobe.io.record import Layout
from logprobe.io.sources import Source
from logprobe.io.table import Table

_READERS: dict[str, Callable[[str, str], Table]] = {
    recognising.CONLL: conll.read,
    recognising.CHAT: chat.read,
    recognising.LINGER: linger.read,
    recognising.IBEX: ibex.read,
    recognising.SYNTAXGYM: syntaxgym.read,
}


def in_field_format(source: Source, reading: ReadOptions) -> tuple[Layout, str] | None:
    """Return the layout and the format. Return None for any other file, and if the user has said how to cut it up."""
    if reading.split or reading.delimiter or reading.header_row is not None or reading.sheet is not None:
        return None
    layout, format = field_layout(source, reading)
    return None if format is None else (layout, format)


def field_table(source: Source, reading: ReadOptions) -> Table | None:
    if (found := in_field_format(source, reading)) is None:
        return None
    layout, format = found
    for note in layout.notes:
        warn(note)
    text = re.sub(r"\r\n?", "\n", whole_text(source, layout))
    if format == recognising.TEXTGRID:
        return textgrid.read(text, source.name, reading.named)
    return _READERS[format](text, source.name)
