"""`logprobe.read`."""

from typing import Any

from logprobe.errors import LogprobeError
from logprobe.files.columns import Names, as_names, find_column
from logprobe.files.inputs import read_table
from logprobe.files.record import Quoting, Reading, Split
from logprobe.files.table import Table
from logprobe.text.arrangement import arranged
from logprobe.text.columns import usual_columns
from logprobe.text.roles import Roles
from logprobe.text.templates import Template
from logprobe.text.texts import Texts
from logprobe.text.transcripts import is_recording, note_bare_words, with_times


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
) -> Texts:
    """Read texts from files or a data frame. The table's other columns follow along, as they were typed.

    Args:
        source: A path, glob, folder or URL, or a list of them; "-" for standard input; a pandas or polars frame; an
            Arrow table; or a Hugging Face dataset. Files of CoNLL, Praat, CHAT, Linger, PCIbex and SyntaxGym are
            known by their content, and need no options.
        column: The text column, or several; "page.text" is a field inside one. By default the only one that could be.
            It may hold lists of chat messages, or of token ids; or lists of strings, each of which gets its own row.
        context_column: Columns that are joined before the text, and not scored. For a conversation, its prompt.
        context_template: A context made of a row's cells, which are trimmed, such as "Question: {query}\\nAnswer:".
        group: Columns that say which rows are the words or regions of one text.
        order: Columns of numbers that put those rows in order. By default they are in order already. Rows that
            agree in group, order and word, as those of several readers do, are one word and get the same scores.
        region_marker: What separates regions inside a text, such as "*". It is not scored.
        position: A column with the number of each text's critical word, from 1; or one for each text column.
        transcript: For a TextGrid, a text file or a table with the words as they are written. Those are scored, and
            get the times of the words that were spoken.
        sheet: A workbook's sheet, by name or by number from 1.
        split: Cut plain text into a text for each "line" or "paragraph". By default a file is one text.
        encoding: Needed only if the file is not Unicode or Western European.
        delimiter: Needed only if it is not a comma, tab, semicolon or bar, or the file is ambiguous.
        quoting: "standard" if quotes enclose cells, "none" if they are part of the text. By default the file tells.
        header_row: The header's line, from 1, or 0 if there is none and the columns are column_1, column_2…
    """
    roles = {"column": column, "context_column": context_column, "group": group, "order": order, "position": position}
    named = columns_named(context_template, **roles)
    reading = Reading(named, sheet, split, encoding, delimiter, quoting, header_row).checked()
    table = read_table(source, reading)
    if transcript is not None:
        table = with_times(table, transcript, column, reading)
        roles["column"] = None  # it has chosen the tier, or the transcript's column
    elif is_recording(table):
        note_bare_words(table)
    return texts_in(table, region_marker, context_template, **roles)


def columns_named(context_template: str | None = None, **roles: Names) -> tuple[Any, ...]:
    in_template = [] if context_template is None else Template.parse(context_template).names
    return (*named_in(roles), *in_template)


def named_in(roles: dict[str, Names]) -> tuple[Any, ...]:
    return tuple(name for names in roles.values() for name in as_names(names))


def texts_in(
    table: Table, region_marker: str | None = None, context_template: str | None = None, **roles: Names
) -> Texts:
    """`roles` are the options of `read` that name columns."""

    def found(role: str) -> list[Any]:
        return [find_column(table.frame.columns, name, table.name) for name in as_names(roles.get(role))]

    if not len(table.frame.columns):
        raise LogprobeError(f"{table.name} is empty. Give a table with a header and rows.")
    roles = _with_presets(table, roles, region_marker)
    contexts, groups, orders, positions = map(found, ("context_column", "group", "order", "position"))
    columns = found("column")
    in_template = []
    if context_template is not None:
        if contexts:
            raise LogprobeError("context_column and context_template are two ways to give a context. Use one.")
        in_template = [
            find_column(table.frame.columns, name, table.name) for name in Template.parse(context_template).names
        ]
    if not columns:
        taken = [*contexts, *in_template, *groups, *orders, *positions, table.file_column]
        columns, prompts = usual_columns(table, taken, groups)
        if not in_template:
            contexts = contexts or prompts
    if len(set(columns)) < len(columns):
        raise LogprobeError("Name each text column once.")
    if bool(groups or orders) + bool(region_marker) + bool(positions) > 1:
        raise LogprobeError("group=, region_marker and position= are three ways to give regions. Use one.")
    if len(positions) not in (0, 1, len(columns)):
        raise LogprobeError(f"Give one position column, or one for each of the {len(columns)} text columns.")
    order = orders if len(orders) > 1 else next(iter(orders), None)
    return Texts(arranged(table, Roles(columns, contexts, groups, order, positions, region_marker, context_template)))


def _with_presets(table: Table, roles: dict[str, Names], region_marker: str | None) -> dict[str, Names]:
    if (presets := table.presets) is None:
        return roles
    usual: dict[str, Names] = {"column": presets.column}
    if not (region_marker or roles.get("position")):
        usual |= {"group": presets.group, "order": presets.order}
    return usual | {role: names for role, names in roles.items() if as_names(names)}
