"""`logprobe.read`: from files and the user's options to texts."""

from dataclasses import replace
from itertools import chain
from typing import Any

from logprobe.core.errors import LogprobeError, gathering_notes, warn
from logprobe.inputs.arrangement import Texts, Unarranged, arrange, given_of
from logprobe.inputs.cells import CellNotes
from logprobe.inputs.columns import infer_roles, scored_columns
from logprobe.inputs.messages import to_python
from logprobe.inputs.names import side_column
from logprobe.inputs.replies import holds_reply
from logprobe.inputs.roles import ColumnOptions, ContextTemplate, Roles
from logprobe.inputs.tasks import may_be_task, named_texts, pair_table
from logprobe.inputs.transcripts import align_transcript, note_bare_words
from logprobe.io.columns import Names, as_names, find_column, fold_name, free_name
from logprobe.io.names import TABLE_SUFFIXES, suffix_of
from logprobe.io.options import Quoting, ReadOptions, Split
from logprobe.io.sources import copy_pipes
from logprobe.io.table import Table
from logprobe.io.tables import read_table, with_fields

# The options that name columns.
_ROLES = ("column", "context_column", "image_column", "audio_column", "group", "order", "position")


def read(
    source: Any,
    *,
    column: Names = None,
    context_column: Names = None,
    context_template: str | None = None,
    image_column: Names = None,
    audio_column: Names = None,
    fetch: bool = False,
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
            known by their content, and need no options. So are well-known benchmarks, for `choose` and `pairs`.
        column: The text column, or several; "page.text" is a field inside one. By default the answer to a prompt, or
            else the only one that could be. It may hold lists of chat messages, or of token ids; or lists of strings,
            each of which gets its own row. With "", the context itself is the text.
        context_column: Columns that are joined before the text, and not scored. For a conversation, its prompt. By
            default the prompt or question of an answer or of choices, and with "" none.
        context_template: A context made of a row's cells, which are trimmed, such as "Question: {query}\\nAnswer:".
            For `predict` and `generate` it is the whole prompt, unless a text column is named.
        image_column: The column of the images that come before the texts, or one for each text column. A cell holds
            what `image` of `logprobe.score` takes. A path starts from the folder of the table's file.
        audio_column: The same for recordings. Columns called `start` and `end` give the seconds of a row's part.
        fetch: Fetch the images and recordings whose addresses stand in cells or messages. By default none is contacted.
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
    columns = ColumnOptions(
        column=column,
        context_column=context_column,
        context_template=context_template,
        image_column=image_column,
        audio_column=audio_column,
        fetch=fetch,
        group=group,
        order=order,
        region_marker=region_marker,
        position=position,
        transcript=transcript,
    )
    reading = ReadOptions(
        sheet=sheet,
        split=split,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_row=header_row,
        as_typed=bool(as_typed),
    )
    return read_texts(source, columns, reading)


def read_texts(source: Any, columns: ColumnOptions, reading: ReadOptions) -> Texts:
    """Do what `read` does, for options that have been gathered."""
    named = named_columns(columns)
    if reading.split and columns.context_template and named == ("text",):  # a template places each line of a text file
        named = ()
    table = read_table(source, reading.replace(named=named))
    if columns.transcript is not None:
        table = align_transcript(table, columns.transcript, columns.column, reading)
        columns = columns.replace(column=None)  # it has chosen the tier, or the transcript's column
    else:
        note_bare_words(table)
    try:
        return table_to_texts(table, columns, reading.as_typed)
    except LogprobeError as refusal:
        roles = _stated_roles(table, columns, reading.as_typed)
        if not may_be_task(table, roles):
            raise
        return Texts(Unarranged((table, roles), refusal))


def read_pairs(
    source: Any, good: str | None, bad: str | None, columns: ColumnOptions, reading: ReadOptions, keys: Names = None
) -> Texts:
    """Read a table of minimal pairs. The column of a side that is not named is found by its own name.

    `keys` are other columns that the caller will use, and that help to find the header.
    """
    named = named_columns(columns.replace(column=[good or "", bad or "", *as_names(keys)]))
    sources = copy_pipes(source)
    table = None if good or bad else _read_lines_of_pairs(sources, reading)
    table = table or read_table(sources, reading.replace(named=named, as_table=True))
    media = [as_names(columns.image_column), as_names(columns.audio_column)]
    others = [name for name in table.frame if fold_name(name) not in map(fold_name, chain(*media))]
    try:
        sides = [good or side_column(others, "good"), bad or side_column(others, "bad")]
    except LogprobeError:
        if bad or 2 not in map(len, media):
            raise
        return as_pairs(table_to_texts(table, columns.replace(column=good), reading.as_typed), [])
    return table_to_texts(pair_table(table) or table, columns.replace(column=sides), reading.as_typed)


def _read_lines_of_pairs(sources: list[Any], reading: ReadOptions) -> Table | None:
    """Return the pairs of plain text files such as Zorro's, or None if the sources are anything else."""
    if any(isinstance(each, str) and suffix_of(each) in TABLE_SUFFIXES for each in sources):
        return None
    try:
        with gathering_notes():
            table = read_table(sources, reading)
    except LogprobeError:  # reading them as tables will tell
        return None
    return pair_table(table) if table.plain else None


def as_pairs(texts: Texts, keys: list[Any]) -> Texts:
    """Return what `read` has read as minimal pairs, if it holds any. `keys` are fields that the caller will use."""
    table, roles = given_of(texts)
    found = pair_table(table)
    if len(roles.column) == 1 and any(len(names) == 2 for _, names in roles.media_columns):  # one text for both
        twin = free_name(str(roles.column[0]), table.frame.columns)
        found = replace(table, frame=table.frame.assign(**{twin: table.frame[roles.column[0]]}))
        roles = replace(
            roles, column=[*roles.column, twin], inferred=[role for role in roles.inferred if role != "column"]
        )
    elif found is not None and not named_texts(roles):
        sides = [side_column(found.frame.columns, side) for side in ("good", "bad")]
        roles = replace(roles, column=sides, inferred=[role for role in roles.inferred if role != "column"])
    elif len(roles.column) != 2:
        wording = "Give the bad texts too, or read two columns: logprobe.read(…, column=[good, bad])."
        raise LogprobeError(wording, kind="no pairs", option="bad")
    table = with_fields(found or table, keys)
    is_same = table is given_of(texts)[0] and roles == given_of(texts)[1]
    return texts if is_same else Texts(arrange(table, infer_roles(table, roles)))


def table_to_texts(table: Table, columns: ColumnOptions, as_typed: bool, missing: CellNotes | None = None) -> Texts:
    """Return the texts of a table, and give the notes on its missing cells. For a sample, pass the whole input's."""
    arrangement = arrange(table, infer_roles(table, _stated_roles(table, columns, as_typed)))
    if missing is None:
        missing = CellNotes()
        missing.add_table(table)
    for note in missing.notes(scored_columns(*arrangement.given)):
        warn(note)
    return Texts(arrangement)


def named_columns(columns: ColumnOptions) -> tuple[Any, ...]:
    """Return every name that the user has given for a column. They show a reader where the header is."""
    named = [name for role in _ROLES for name in as_names(getattr(columns, role)) if name != ""]
    template = columns.context_template
    return (*named, *([] if template is None else ContextTemplate.parse(template).names))


def _stated_roles(table: Table, columns: ColumnOptions, as_typed: bool) -> Roles:
    """Return what the user and the file's format say about the columns, by their true names."""
    if not len(table.frame.columns):
        wording = "{table} is empty. Give a table with a header and rows."
        raise LogprobeError(wording, kind="empty input", table=table.name)
    stated = {role: as_names(getattr(columns, role)) for role in _ROLES}
    first_rows = (to_python(row) for row in table.frame.head(1).to_dict("records"))
    if not named_columns(columns) and any(map(holds_reply, first_rows)):
        raise LogprobeError(
            "{table} holds an API's replies, which would be scored afresh and without their requests. For their own "
            "scores use logprobe.open or logprobe score. To score one of their fields, name it with column=.",
            kind="saved replies",
            option="column",
            table=table.name,
        )
    if (presets := table.presets) is not None:
        usual: dict[str, Names] = {"column": presets.column}
        if not (columns.region_marker or stated["position"]):
            usual |= {"group": presets.group, "order": presets.order}
        stated |= {role: as_names(names) for role, names in usual.items() if not stated[role]}
    found = {
        role: [find_column(table.frame.columns, name, table.name) for name in names if name != ""]
        for role, names in stated.items()
    }
    inferred = [role for role in ("column", "context_column", "order") if not stated[role]]
    if columns.context_template is not None and "context_column" in inferred:
        inferred.remove("context_column")
    orders = found["order"]
    roles = Roles(
        column=found["column"],
        context_column=found["context_column"],
        group=found["group"],
        order=orders if len(orders) > 1 else next(iter(orders), None),
        position=found["position"],
        region_marker=columns.region_marker,
        context_template=columns.context_template,
        inferred=inferred,
        as_typed=as_typed,
        image_column=found["image_column"],
        audio_column=found["audio_column"],
        fetch=columns.fetch,
    )
    if conflict := _conflict(roles):
        raise LogprobeError(conflict, kind="conflicting options")
    return roles


def _conflict(roles: Roles) -> str | None:
    """Return why the roles can't hold together, if they can't."""
    has_template = roles.context_template is not None
    if has_template and roles.context_column:
        return "context_column and context_template are two ways to give a context. Use one."
    if not (has_template or roles.media_columns or roles.column or roles.context_column or "column" in roles.inferred):
        return "Without a text column the context is the text. Give context_template or context_column."
    if len(set(roles.column)) < len(roles.column):
        return "Name each text column once."
    if roles.grouped + bool(roles.region_marker) + bool(roles.position) > 1:
        return "group=, region_marker and position= are three ways to give regions. Use one."
    if len(roles.position) not in (0, 1, len(roles.column)):
        return f"Give one position column, or one for each of the {len(roles.column) or 1} text columns."
    return None
