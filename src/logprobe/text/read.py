"""`logprobe.read`."""

from dataclasses import replace
from typing import Any, get_args

from logprobe.checks import one_of, whole_number
from logprobe.errors import LogprobeError
from logprobe.files.columns import Names, as_names, find_column
from logprobe.text.columns import text_column
from logprobe.text.files.plain import Split
from logprobe.text.files.sources import read_table
from logprobe.text.files.table import Quoting, Reading, Table
from logprobe.text.texts import Roles, Texts


def read(
    source: Any,
    *,
    column: Names = None,
    context_column: Names = None,
    group: Names = None,
    order: str | None = None,
    region_marker: str | None = None,
    position: Names = None,
    sheet: str | int | None = None,
    split: Split | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: Quoting | None = None,
    header_row: int | None = None,
) -> Texts:
    """Read texts from files or a data frame. The table's other columns follow along, as they were typed.

    Args:
        source: A path, glob or folder, or a list of them; "-" for standard input; a pandas or polars frame; an Arrow
            table; or a Hugging Face dataset.
        column: The text column, or several. By default the only one that could be.
        context_column: Columns that are joined before the text, and not scored.
        group: Columns that say which rows are the words or regions of one text.
        order: A column of numbers that puts those rows in order. By default they are in order already.
        region_marker: What separates regions inside a text, such as "*". It is not scored.
        position: A column with the number of each text's critical word, from 1; or one for each text column.
        sheet: A workbook's sheet, by name or by number from 1.
        split: Cut plain text into a text for each "line" or "paragraph". By default a file is one text.
        encoding: Needed only if the file is not Unicode or Western European.
        delimiter: Needed only if it is not a comma, tab, semicolon or bar, or the file is ambiguous.
        quoting: "standard" if quotes enclose cells, "none" if they are part of the text. By default the file tells.
        header_row: The header's line, from 1, or 0 if there is none and the columns are column_1, column_2…
    """
    names = [*as_names(column), *as_names(context_column), *as_names(group), *as_names(order), *as_names(position)]
    reading = checked(Reading(tuple(names), sheet, split, encoding, delimiter, quoting, header_row))
    return texts_in(
        read_table(source, reading),
        column=column,
        context_column=context_column,
        group=group,
        order=order,
        region_marker=region_marker,
        position=position,
    )


def texts_in(
    table: Table,
    *,
    column: Names = None,
    context_column: Names = None,
    group: Names = None,
    order: str | None = None,
    region_marker: str | None = None,
    position: Names = None,
) -> Texts:
    def found(names: Names) -> list[Any]:
        return [find_column(table.frame.columns, name, table.name) for name in as_names(names)]

    if not table.plain and not len(table.frame.columns):
        raise LogprobeError(f"{table.name} is empty. Give a table with a header and rows.")
    contexts, groups, orders, positions = found(context_column), found(group), found(order), found(position)
    taken = [*contexts, *groups, *orders, *positions, table.file_column]
    columns = found(column) or ["text" if table.plain else text_column(table, taken, groups)]
    if len(set(columns)) < len(columns) or len(orders) > 1:
        raise LogprobeError("Name each text column once, and one order column at most.")
    if bool(groups or orders) + bool(region_marker) + bool(positions) > 1:
        raise LogprobeError("--group, --region-marker and --position are three ways to give regions. Use one.")
    if len(positions) not in (0, 1, len(columns)):
        raise LogprobeError(f"Give one position column, or one for each of the {len(columns)} text columns.")
    return Texts(table, Roles(columns, contexts, groups, next(iter(orders), None), positions, region_marker))


def checked(reading: Reading) -> Reading:
    delimiter = {"\\t": "\t", "tab": "\t"}.get(reading.delimiter or "", reading.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise LogprobeError(f"delimiter must be one character, or 'tab', not {delimiter!r}.")
    one_of("split", reading.split, (None, *get_args(Split)))
    one_of("quoting", reading.quoting, (None, *get_args(Quoting)))
    if reading.header_row is not None:
        whole_number("header_row", reading.header_row, 0, why=" (it is the header's line, or 0 if there is none)")
    return replace(reading, delimiter=delimiter)
