"""Which cells of a user's table make up which text."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from logprobe.errors import LogprobeError, warn
from logprobe.files.columns import find_column, folded
from logprobe.files.record import Doubt
from logprobe.files.table import Table
from logprobe.ragged import Floats, Ints, bounds_of, owners, ranges
from logprobe.text.cells import EDGE_SPACE, Notes, fault_of, has_edge_space, stored_number
from logprobe.text.chat import Conversation
from logprobe.text.chat_tables import are_conversations, conversations_in
from logprobe.text.grouping import Grouping, grouping_of, one_for_each_group
from logprobe.text.ids import holds_ids, ids_in
from logprobe.text.lists import Lists, holds_strings, one_row_for_each_string
from logprobe.text.parts import Parts, marked_regions
from logprobe.text.positions import misplaced_positions
from logprobe.text.roles import Roles
from logprobe.text.slips import rows_with_marks
from logprobe.text.templates import Template
from logprobe.text.values import numbers_in, strings_in
from logprobe.text.word_tables import doubts_about_rows


@dataclass(frozen=True)
class Arrangement:
    """With several text columns, a row's texts follow one another."""

    table: Table
    roles: Roles
    row: Ints  # each text's first
    column: Ints  # each text's, among the text columns
    contexts: list[list[str]]  # for each context column, each text's
    strings: list[str] = field(default_factory=list)  # unless the texts are joined from rows, or conversations
    parts: Parts | None = None
    positions: Floats | None = None
    conversations: list[Conversation] | None = None
    ids: list[Ints] | None = None
    context_ids: list[Ints] | None = None
    lists: Lists | None = None  # if a column held lists of strings, each of which now has its own row
    original: Ints | None = None  # in long data, for each row of the table, the row that is scored for it

    @property
    def has_own_rows(self) -> bool:
        """Whether each text has a row with the user's columns, to which a result for it can be attached."""
        return not self.table.plain and not self.roles.grouped


def arranged(table: Table, roles: Roles, quiet: bool = False) -> Arrangement:
    """`quiet` is for a table whose notes have been given."""
    notes = Notes()
    table = _settled(table, roles, notes)
    table, lists = _without_lists(table, roles)
    grouping = grouping_of(table, roles)
    n_columns = len(roles.column)
    row = np.repeat(grouping.firsts, n_columns)
    column = np.tile(np.arange(n_columns), len(grouping.firsts))
    texts = Arrangement(table, roles, row, column, contexts=[], lists=lists, original=grouping.original)
    doubts = []
    if are_conversations(table, roles):
        texts = replace(texts, conversations=conversations_in(table, roles))
    elif holds_ids(table.frame[roles.column[0]]):
        texts = _as_ids(texts)
    else:
        cells = [strings_in(table, name) for name in roles.column]
        texts = _as_strings(texts, cells, grouping)
        _note_cells(table, roles, cells, notes)
        if lists is None:
            doubts += doubts_about_rows(table, roles, grouping, cells)
        if texts.positions is not None:
            doubts += misplaced_positions(table, roles, texts.strings, texts.positions)
    if not quiet:
        for sentence in [*notes.sentences(), *doubts]:
            warn(sentence)
    return texts


def _as_strings(texts: Arrangement, cells: list[list[str]], grouping: Grouping) -> Arrangement:
    table = texts.table
    roles = texts.roles
    contexts = [_contexts_in(table, roles, name, grouping) for name in roles.context_column]
    if roles.context_template is not None:
        contexts = [_from_template(table, roles, grouping.firsts)]
    texts = replace(texts, contexts=[[cell for cell in own for _ in cells] for own in contexts])
    if roles.grouped:
        return _in_groups(texts, cells, grouping)
    return _by_row(texts, cells)


def _settled(table: Table, roles: Roles, notes: Notes) -> Table:
    """Act on the reader's doubts about the cells that will be used. Those that are only carried stay as typed."""
    scored = {*roles.column, *roles.context_column, *_in_template(table, roles).values()}
    used = {*scored, *roles.group, *roles.orders, *roles.position}
    missing: dict[Any, list[int]] = {}
    for row, doubt in table.doubts:
        if doubt.effect == "fault" and doubt.column in used:
            raise fault_of(doubt).at(table.place(row))
        if doubt.effect == "missing" and doubt.column in scored:
            missing.setdefault(doubt.column, []).append(row)
        if doubt.column in scored or doubt.effect == "note":
            notes.add(doubt, [table.place(row)])
    frame = table.frame.copy(deep=False)
    for name, rows in missing.items():
        frame[name] = frame[name].mask(np.isin(np.arange(len(frame)), rows))
    return replace(table, frame=frame, doubts=[])


def _without_lists(table: Table, roles: Roles) -> tuple[Table, Lists | None]:
    used = dict.fromkeys([*roles.column, *roles.context_column, *_in_template(table, roles).values()])
    names = [name for name in used if holds_strings(table.frame[name])]
    if not names:
        return table, None
    if len(names) > 1 or len(roles.column) > 1:
        raise LogprobeError(f"{names[0]!r} holds lists of texts. Name one text column, and only one that has lists.")
    roles.check_whole("Each text of a list")
    return one_row_for_each_string(table, names[0])


def _in_template(table: Table, roles: Roles) -> dict[str, Any]:
    """The column that each name of the context's template means."""
    names = [] if roles.context_template is None else Template.parse(roles.context_template).names
    return {name: find_column(table.frame.columns, name, table.name) for name in names}


def _from_template(table: Table, roles: Roles, rows: Ints) -> list[str]:
    template = Template.parse(roles.context_template)
    cells = {name: strings_in(table, column) for name, column in _in_template(table, roles).items()}
    return [template.filled({name: own[row] for name, own in cells.items()}) for row in rows.tolist()]


def _note_cells(table: Table, roles: Roles, cells: list[list[str]], notes: Notes) -> None:
    def note(doubt: Doubt, rows: list[int]) -> None:
        if rows:
            notes.add(doubt, list(map(table.place, rows[:100])), len(rows))

    has_prompts = len(roles.column) == 2 and "prompt" in map(folded, table.frame.columns)  # which `pairs` puts first
    may_have_edges = has_prompts or table.plain or roles.grouped or roles.context_column or roles.region_marker
    may_have_edges = may_have_edges or roles.context_template
    for name, strings in zip(roles.column, cells, strict=True):
        if table.hides_formats:
            stored = enumerate(table.frame[name].tolist())
            note(stored_number(name), [row for row, cell in stored if not isinstance(cell, str) and strings[row]])
        if not may_have_edges:
            untrimmed = (row for row, text in enumerate(strings) if text != text.strip())
            note(Doubt(name, EDGE_SPACE), [row for row in untrimmed if has_edge_space(strings[row], table.has_cells)])
        if table.presets is None or not roles.grouped:  # the words of a treebank are what they are
            for message, rows in rows_with_marks(strings, roles.region_marker, table.plain).items():
                note(Doubt(name, message), rows)
    for name in roles.context_column or _in_template(table, roles).values():
        for message, rows in rows_with_marks(strings_in(table, name), None, table.plain).items():
            note(Doubt(name, message), rows)


def keeps_whitespace(table: Table, roles: Roles) -> bool:
    """Whether a text and its context are joined as they are. In a grid of cells, or among pieces, it is a slip."""
    return not (table.has_cells or roles.has_pieces)


def _contexts_in(table: Table, roles: Roles, name: Any, grouping: Grouping) -> list[str]:
    if keeps_whitespace(table, roles):
        return strings_in(table, name)
    return one_for_each_group(table, name, grouping)


def _as_ids(texts: Arrangement) -> Arrangement:
    table = texts.table
    roles = texts.roles
    roles.check_whole("A list of token ids")
    roles.check_no_template("A list of token ids")

    def column(name: Any) -> list[Ints]:
        return [ids_in(cell, f"{table.place(row)}: {name!r}") for row, cell in enumerate(table.frame[name])]

    ids = [cell for row in zip(*map(column, roles.column), strict=True) for cell in row]
    if not roles.context_column:
        return replace(texts, ids=ids)
    contexts = [np.concatenate(cells) for cells in zip(*map(column, roles.context_column), strict=True)]
    return replace(texts, ids=ids, context_ids=[contexts[row] for row in texts.row])


def _in_groups(texts: Arrangement, cells: list[list[str]], grouping: Grouping) -> Arrangement:
    sizes = np.repeat(np.diff(grouping.bounds), len(cells))
    index = ranges(np.repeat(grouping.bounds[:-1], len(cells)), sizes)
    rows = grouping.rows[index]
    places = zip(texts.column[owners(sizes)].tolist(), rows.tolist(), strict=True)
    strings = [cells[column][row].strip() for column, row in places]
    parts = Parts(strings, bounds_of(sizes), rows, grouping.numbers[index])
    presets = texts.table.presets
    if presets is not None and presets.gaps is not None and texts.roles.column == [presets.column]:
        parts = replace(parts, gaps=[presets.gaps[row] for row in rows.tolist()])
    return replace(texts, parts=parts)


def _by_row(texts: Arrangement, cells: list[list[str]]) -> Arrangement:
    roles = texts.roles
    texts = replace(texts, strings=[cell for row in zip(*cells, strict=True) for cell in row])
    if roles.region_marker:
        return replace(texts, parts=marked_regions(texts.strings, texts.row, roles.region_marker, texts.table.name))
    if roles.position:
        names = roles.position * (len(cells) // len(roles.position))
        return replace(texts, positions=np.column_stack([numbers_in(texts.table, name) for name in names]).ravel())
    return texts
