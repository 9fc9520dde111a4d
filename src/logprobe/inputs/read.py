"""`logprobe.read`."""

from dataclasses import replace
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.inputs.arrangement import Texts, arrange
from logprobe.inputs.columns import infer_roles, side_column
from logprobe.inputs.options import ColumnOptions
from logprobe.inputs.roles import ContextTemplate, Roles
from logprobe.inputs.transcripts import is_recording, note_bare_words, with_times
from logprobe.io.columns import Names, as_names, find_column
from logprobe.io.options import Quoting, ReadOptions, Split
from logprobe.io.table import Table
from logprobe.io.tables import read_table


def read(
    source: Any,
    *,
    column: Names = None,
    context_column: Names = None,
    context_template: str | None = None,
    group: Names = None,
    order: Names = None,
    region_marker: str | None = None,
    position: Names = None,
    transcript: Any = None,
    sheet: str | int | None = None,
    split: Split | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: Quoting | None = None,
    header_row: int | None = None,
    as_typed: bool = False,
) -> Texts:
    """Read texts from files or a data frame. The table's other columns follow along, as they were typed.

    Args:
        source: A path, glob, folder or URL, or a list of them; "-" for standard input; a pandas or polars frame; an
            Arrow table; or a Hugging Face dataset. Files of CoNLL, Praat, CHAT, Linger, PCIbex and SyntaxGym are
            known by their content, and need no options.
        column: The text column, or several; "page.text" is a field inside one. By default the answer to a prompt, or
            else the only one that could be. It may hold lists of chat messages, or of token ids; or lists of strings,
            each of which gets its own row. With "", the context itself is the text.
        context_column: Columns that are joined before the text, and not scored. For a conversation, its prompt. By
            default the prompt or question of an answer or of choices, and with "" none.
        context_template: A context made of a row's cells, which are trimmed, such as "Question: {query}\\nAnswer:".
            For `predict` and `generate` it is the whole prompt, unless a text column is named.
        group: Columns that say which rows are the words or regions of one text.
        order: Columns of numbers that put those rows in order. By default a column that is plainly their position.
            Rows that agree in group, order and word, as several readers' do, are one word and get the same scores.
        region_marker: What separates regions inside a text, such as "*". It is not scored.
        position: A column with the number of each text's critical word, from 1; or one for each text column.
        transcript: For a TextGrid, a text file or a table with the words as they are written. Those are scored, and
            get the times of the words that were spoken.
        sheet: A workbook's sheet, by name or by number from 1.
        split: Cut plain text into a text for each "line" or "paragraph". By default a file is one text.
        encoding: Needed only if the one that is detected is wrong.
        delimiter: Needed only if it is not a comma, tab, semicolon or bar, or the file is ambiguous.
        quoting: "standard" if quotes enclose cells, "none" if they are part of the text. By default the file tells.
        header_row: The header's line, from 1, or 0 if there is none and the columns are column_1, column_2…
        as_typed: Trim nothing, keep a file's line ends, and refuse no mark, space or position that looks like a slip.
    """
    roles = {"column": column, "context_column": context_column, "group": group, "order": order, "position": position}
    named = columns_named(context_template, **roles)
    reading = ReadOptions(
        named, sheet, split, encoding, delimiter, quoting, header_row, as_typed=bool(as_typed)
    ).checked()
    table = read_table(source, reading)
    if transcript is not None:
        table = with_times(table, transcript, column, reading)
        roles["column"] = None  # it has chosen the tier, or the transcript's column
    elif is_recording(table):
        note_bare_words(table)
    return texts_in(table, region_marker, context_template, bool(as_typed), **roles)


def read_pairs(
    source: Any, good: str | None, bad: str | None, columns: ColumnOptions, reading: ReadOptions, keys: Names = None
) -> Texts:
    """Read a table of minimal pairs. The column of a side that is not named is found by its own name.

    `keys` are other columns that the caller will use, and that help to find the header.
    """
    named = columns_named(columns.context_template, sides=[good or "", bad or ""], keys=keys, c=columns.context_column)
    table = read_table(source, reading.replace(named=named, as_table=True))
    sides = [good or side_column(table.frame.columns, "good"), bad or side_column(table.frame.columns, "bad")]
    template = columns.context_template
    return texts_in(table, None, template, reading.as_typed, column=sides, context_column=columns.context_column)


def columns_named(context_template: str | None = None, **roles: Names) -> tuple[Any, ...]:
    in_template = [] if context_template is None else ContextTemplate.parse(context_template).names
    return (*named_in(roles), *in_template)


def named_in(roles: dict[str, Names]) -> tuple[Any, ...]:
    return tuple(name for names in roles.values() for name in as_names(names) if name != "")


def texts_in(
    table: Table,
    region_marker: str | None = None,
    context_template: str | None = None,
    as_typed: bool = False,
    **roles: Names,
) -> Texts:
    """`roles` are the options of `read` that name columns."""
    return Texts(
        arrange(table, infer_roles(table, roles_in(table, region_marker, context_template, as_typed, **roles)))
    )


def texts_as(rows: list[dict[str, Any]], roles: Roles) -> Texts:
    """Return more rows of a table whose roles have been decided. They may lack a context that we inferred."""
    table = read_table(rows, ReadOptions((*roles.column, *roles.context_column, *roles.template_names)))
    optional = roles.context_column if "context_column" in roles.inferred else []
    for name in (name for name in (*roles.column, *roles.context_column) if name not in optional):
        find_column(table.frame.columns, name, table.name)
    frame = table.frame.assign(**{name: None for name in optional if name not in table.frame})
    return Texts(arrange(replace(table, frame=frame), roles))


def roles_in(
    table: Table, region_marker: str | None, context_template: str | None, as_typed: bool, **roles: Names
) -> Roles:
    """Return what the user and the file's format say, by the columns' true names."""

    def found(role: str) -> list[Any]:
        return [find_column(table.frame.columns, name, table.name) for name in as_names(roles.get(role)) if name != ""]

    if not len(table.frame.columns):
        raise LogprobeError(f"{table.name} is empty. Give a table with a header and rows.")
    roles = _with_presets(table, roles, region_marker)
    columns, contexts, groups, orders, positions = map(
        found, ("column", "context_column", "group", "order", "position")
    )
    inferred = [role for role in ("column", "context_column", "order") if not as_names(roles.get(role))]
    if context_template is not None:
        if contexts:
            raise LogprobeError("context_column and context_template are two ways to give a context. Use one.")
        inferred = [role for role in inferred if role != "context_column"]
    elif not (columns or contexts or "column" in inferred):
        raise LogprobeError("Without a text column the context is the text. Give context_template or context_column.")
    if len(set(columns)) < len(columns):
        raise LogprobeError("Name each text column once.")
    if bool(groups or orders) + bool(region_marker) + bool(positions) > 1:
        raise LogprobeError("group=, region_marker and position= are three ways to give regions. Use one.")
    if len(positions) not in (0, 1, len(columns)):
        raise LogprobeError(f"Give one position column, or one for each of the {len(columns) or 1} text columns.")
    order = orders if len(orders) > 1 else next(iter(orders), None)
    return Roles(columns, contexts, groups, order, positions, region_marker, context_template, None, inferred, as_typed)


def _with_presets(table: Table, roles: dict[str, Names], region_marker: str | None) -> dict[str, Names]:
    if (presets := table.presets) is None:
        return roles
    usual: dict[str, Names] = {"column": presets.column}
    if not (region_marker or roles.get("position")):
        usual |= {"group": presets.group, "order": presets.order}
    return usual | {role: names for role, names in roles.items() if as_names(names)}
