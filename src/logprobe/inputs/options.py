"""The options that say what the columns of a table are for. This module imports nothing heavy."""

from typing import Any

from logprobe.core.options import Options, option


def _names(help: str, *flags: str) -> Any:
    """Declare an option that takes a name or several. A data frame's columns needn't be named by strings."""
    return option(None, help, "Tables", *flags, flag_type=list[str] | None)


class ColumnOptions(Options):
    """What the user says about a table's columns. `logprobe.read` describes each option in full."""

    column: Any = _names("The text column. May be repeated.", "--column", "-c")
    context_column: Any = _names("A column that comes before the text. May be repeated.")
    context_template: str | None = option(
        None, r"A context made of cells, such as 'Q: {query}\nA:', where \n is a line break.", "Tables"
    )
    group: Any = _names("Rows that agree here are one text. May be repeated.")
    order: Any = _names("A column of numbers that puts a text's rows in order. May be repeated.")
    region_marker: str | None = option(None, "What separates regions inside a text, such as '*'.", "Tables")
    position: Any = _names("A column with the critical word's number, from 1. One for each --column.")
    transcript: Any = option(
        None, "For a TextGrid: a file with the words as they are written.", "Tables", flag_type=str | None
    )
