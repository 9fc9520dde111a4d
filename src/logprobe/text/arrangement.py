"""Which cells of a user's table make up which text."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError, warn
from logprobe.files.columns import as_names, find_column, folded
from logprobe.files.record import Doubt, Fault
from logprobe.files.table import Table
from logprobe.ragged import Floats, Ints, bounds_of, changes, owners, ranges
from logprobe.text.cells import EDGE_SPACE, Notes, NotText, fault_of, has_edge_space, stored_number, text_of
from logprobe.text.chat import Conversation
from logprobe.text.chat_columns import REPLY_NAMES, Companions, conversation_of, holds_conversations
from logprobe.text.ids import holds_ids, ids_in
from logprobe.text.lists import Lists, holds_strings, one_row_for_each_string
from logprobe.text.templates import Template


@dataclass(frozen=True)
class Roles:
    """What the table's columns are for, by their true names."""

    column: list[Any]
    context_column: list[Any]
    group: list[Any]
    order: Any
    position: list[Any]
    region_marker: str | None
    context_template: str | None = None

    @property
    def grouped(self) -> bool:
        return bool(self.group) or self.order is not None


@dataclass(frozen=True)
class Parts:
    """The rows or marked regions that texts are joined from. Text t has the parts `bounds[t]:bounds[t + 1]`."""

    strings: list[str]
    bounds: Ints
    row: Ints
    number: Ints | Floats  # its order value, or else its place in the text, from 1
    spaced: list[bool] | None = None  # for marked regions: whitespace stood at the marker before it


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

    @property
    def has_own_rows(self) -> bool:
        """Whether each text has a row with the user's columns, to which a result for it can be attached."""
        return not self.table.plain and not self.roles.grouped


def arranged(table: Table, roles: Roles, quiet: bool = False) -> Arrangement:
    """`quiet` is for a table whose notes have been given."""
    notes = Notes()
    table = _settled(table, roles, notes)
    table, lists = _without_lists(table, roles)
    rows, bounds, numbers = _grouped_rows(table, roles)
    n_columns = len(roles.column)
    row = np.repeat(rows[bounds[:-1]], n_columns)
    column = np.tile(np.arange(n_columns), len(bounds) - 1)
    texts = Arrangement(table, roles, row, column, contexts=[], lists=lists)
    if _are_conversations(table, roles):
        texts = replace(texts, conversations=_conversations(table, roles))
    elif holds_ids(table.frame[roles.column[0]]):
        texts = _as_ids(texts)
    else:
        contexts = [_contexts_in(table, roles, name, rows, bounds) for name in roles.context_column]
        if roles.context_template is not None:
            contexts = [_from_template(table, roles, rows[bounds[:-1]])]
        texts = replace(texts, contexts=[[cell for cell in own for _ in range(n_columns)] for own in contexts])
        cells = [_strings_in(table, name) for name in roles.column]
        _note_cells(table, roles, cells, notes)
        texts = _in_groups(texts, cells, rows, bounds, numbers) if roles.grouped else _by_row(texts, cells)
    if not quiet:
        for sentence in notes.sentences():
            warn(sentence)
    return texts


def _settled(table: Table, roles: Roles, notes: Notes) -> Table:
    """Act on the reader's doubts about the cells that will be used. Those that are only carried stay as typed."""
    scored = {*roles.column, *roles.context_column, *_in_template(table, roles).values()}
    used = {*scored, *roles.group, roles.order, *roles.position}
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
    _check_whole(roles, "Each text of a list")
    return one_row_for_each_string(table, names[0])


def _in_template(table: Table, roles: Roles) -> dict[str, Any]:
    """The column that each name of the context's template means."""
    names = [] if roles.context_template is None else Template.parse(roles.context_template).names
    return {name: find_column(table.frame.columns, name, table.name) for name in names}


def _from_template(table: Table, roles: Roles, rows: Ints) -> list[str]:
    template = Template.parse(roles.context_template)
    cells = {name: _strings_in(table, column) for name, column in _in_template(table, roles).items()}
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


def keeps_whitespace(table: Table, roles: Roles) -> bool:
    """Whether a text and its context are joined as they are. In a grid of cells, or among pieces, it is a slip."""
    are_pieces = roles.grouped or roles.region_marker or len(roles.context_column) > 1 or roles.context_template
    return not (table.has_cells or are_pieces)


def _contexts_in(table: Table, roles: Roles, name: Any, rows: Ints, bounds: Ints) -> list[str]:
    if keeps_whitespace(table, roles):
        return _strings_in(table, name)
    return _one_for_each_group(table, name, rows, bounds)


def _are_conversations(table: Table, roles: Roles) -> bool:
    """They are if a text or its prompt is a list of messages."""
    names = [*roles.column, *roles.context_column]
    if folded(roles.column[0]) in REPLY_NAMES:
        names += [name for name in table.frame.columns if folded(name) == "prompt"]
    return any(holds_conversations(table.frame[name]) for name in names)


def _conversations(table: Table, roles: Roles) -> list[Conversation]:
    _check_whole(roles, "A conversation")
    _check_no_template(roles, "A conversation")
    companions = Companions.among(table.frame.columns, roles.column, roles.context_column)
    names = [*roles.column, *companions.names]
    conversations = []
    for number, cells in enumerate(zip(*(table.frame[name] for name in names), strict=True)):
        row = dict(zip(names, cells, strict=True))
        place = str(table.place(number))
        conversations += [conversation_of(row[name], row, companions, place) for name in roles.column]
    return conversations


def _as_ids(texts: Arrangement) -> Arrangement:
    table = texts.table
    roles = texts.roles
    _check_whole(roles, "A list of token ids")
    _check_no_template(roles, "A list of token ids")

    def column(name: Any) -> list[Ints]:
        return [ids_in(cell, f"{table.place(row)}: {name!r}") for row, cell in enumerate(table.frame[name])]

    ids = [cell for row in zip(*map(column, roles.column), strict=True) for cell in row]
    if not roles.context_column:
        return replace(texts, ids=ids)
    contexts = [np.concatenate(cells) for cells in zip(*map(column, roles.context_column), strict=True)]
    return replace(texts, ids=ids, context_ids=[contexts[row] for row in texts.row])


def _check_whole(roles: Roles, what: str) -> None:
    if roles.grouped or roles.position or roles.region_marker:
        raise LogprobeError(f"{what} is scored whole. Leave out groups, positions and region markers.")


def _check_no_template(roles: Roles, what: str) -> None:
    if roles.context_template is not None:
        raise LogprobeError(f"{what} takes its context from a column. Use context_column, not context_template.")


def _in_groups(texts: Arrangement, cells: list[list[str]], rows: Ints, bounds: Ints, numbers: Any) -> Arrangement:
    sizes = np.repeat(np.diff(bounds), len(cells))
    index = ranges(np.repeat(bounds[:-1], len(cells)), sizes)
    places = zip(texts.column[owners(sizes)].tolist(), rows[index].tolist(), strict=True)
    strings = [cells[column][row].strip() for column, row in places]
    return replace(texts, parts=Parts(strings, bounds_of(sizes), rows[index], numbers[index]))


def _by_row(texts: Arrangement, cells: list[list[str]]) -> Arrangement:
    roles = texts.roles
    texts = replace(texts, strings=[cell for row in zip(*cells, strict=True) for cell in row])
    if roles.region_marker:
        return replace(texts, parts=_marked_regions(texts.strings, texts.row, roles.region_marker, texts.table.name))
    if roles.position:
        names = roles.position * (len(cells) // len(roles.position))
        return replace(texts, positions=np.column_stack([_numbers_in(texts.table, name) for name in names]).ravel())
    return texts


def _strings_in(table: Table, name: Any) -> list[str]:
    column = table.frame[name]
    if column.dtype.kind in "iu" or column.dtype == "str":
        return column.astype("str").fillna("").tolist()
    cells = column.tolist()
    for row, cell in enumerate(cells):
        try:
            cells[row] = text_of(cell)
        except NotText as error:
            fix = f"Name another column, or a field inside it, as in {name}.text."
            raise Fault(f"{name!r} {error}", fix).at(table.place(row)) from None
    return cells


def _keys_in(table: Table, name: Any) -> tuple[Ints, pd.Series]:
    """Which key each row has, and those keys: without stray spaces, and with full-width digits as plain ones."""
    column = table.frame[name]
    if column.dtype != "str" and column.dtype.kind not in "iu":
        column = pd.Series(_strings_in(table, name), dtype="str")
    index, distinct = pd.factorize(column)
    keys = pd.Series(
        [*map(str, distinct.tolist()), ""], dtype="str"
    )  # the last is for missing cells, whose index is -1
    return index, keys.str.normalize("NFKC").str.strip()


def _numbers_in(table: Table, name: Any) -> Floats:
    """A column as numbers, NaN where it is empty."""
    index, keys = _keys_in(table, name)
    numbers = pd.to_numeric(keys, errors="coerce").to_numpy(float)
    is_wrong = ~np.isfinite(numbers) & ~keys.isin(["", "NA"]).to_numpy()
    for row in np.flatnonzero(is_wrong[index])[:1]:
        raise LogprobeError(f"{table.place(row)}: {name!r} is {keys[index[row]]!r}, which is not a number. Correct it.")
    return numbers[index]


def _grouped_rows(table: Table, roles: Roles) -> tuple[Ints, Ints, Ints | Floats]:
    """The rows in the order in which they are joined, where each group begins, and each row's number in its group."""
    n = len(table.frame)
    if not roles.grouped:
        return np.arange(n), np.arange(n + 1), np.ones(n, np.int64)
    group = np.zeros(n, np.int64)
    for name in dict.fromkeys([*as_names(table.file_column), *roles.group]):
        index, keys = _keys_in(table, name)
        _require(table, roles, name, (keys == "").to_numpy()[index])
        group = pd.factorize(group * len(keys) + pd.factorize(keys)[0][index])[0]  # numbered as they first appear
    order = np.arange(n, dtype=float) if roles.order is None else _numbers_in(table, roles.order)
    _require(table, roles, roles.order, np.isnan(order))
    rows = np.lexsort((order, group))
    bounds = np.append(np.flatnonzero(changes(group[rows])), n)
    order = order[rows]
    for i in np.flatnonzero((group[rows][1:] == group[rows][:-1]) & (order[1:] == order[:-1]))[:1]:
        raise LogprobeError(
            f"{table.place(rows[i + 1])} repeats the {roles.order!r} of {table.place(rows[i])} ({order[i]:g}) in the "
            "same text. Name every column that tells texts apart with --group, or remove the repeated rows."
        )
    if roles.order is None:
        return rows, bounds, ranges(1, np.diff(bounds))
    if (order % 1 == 0).all():
        return rows, bounds, order.astype(np.int64)
    return rows, bounds, order


def _require(table: Table, roles: Roles, name: Any, missing: Any) -> None:
    """A row with text must say where it belongs. One without, such as a note under the table, needn't."""
    if missing.any():
        texts = [_strings_in(table, column) for column in roles.column]
        for row in np.flatnonzero(missing).tolist():
            if any(cells[row].strip() for cells in texts):
                raise LogprobeError(f"{table.place(row)}: {name!r} is empty. Fill it in for every row.")


def _one_for_each_group(table: Table, name: Any, rows: Ints, bounds: Ints) -> list[str]:
    """A group's context may stand in one of its rows or in all of them."""
    cells = _strings_in(table, name)
    found = [""] * (len(bounds) - 1)
    for group, row in zip(owners(np.diff(bounds)).tolist(), rows.tolist(), strict=True):
        if cell := cells[row].strip():
            if found[group] not in ("", cell):
                raise LogprobeError(
                    f"{table.place(row)}: {name!r} differs within one text. Give each text one context."
                )
            found[group] = cell
    return found


def _marked_regions(texts: list[str], row: Ints, marker: str, source: str) -> Parts:
    if texts and not any(marker in text for text in texts):
        raise LogprobeError(
            f"No text of {source} has the region marker {marker!r}. Check --region-marker and --column."
        )
    texts = [text.strip() for text in texts]
    # A marker at an edge of every text frames it. At the edge of some, it marks an empty region.
    if all(text.startswith(marker) for text in texts if text):
        texts = [text.removeprefix(marker) for text in texts]
    if all(text.endswith(marker) for text in texts if text):
        texts = [text.removesuffix(marker) for text in texts]
    regions = [text.split(marker) for text in texts]
    spaced = []
    gap = False
    for region in chain.from_iterable(regions):
        spaced.append(gap or region[:1].isspace())
        gap = region[-1].isspace() if region else gap
    sizes = np.fromiter(map(len, regions), np.int64, len(regions))
    strings = [region.strip() for own in regions for region in own]
    return Parts(strings, bounds_of(sizes), np.repeat(row, sizes), ranges(1, sizes), spaced)
