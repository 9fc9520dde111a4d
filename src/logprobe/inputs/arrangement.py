"""Which cells of a user's table make up which text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints, bounds_of, owners, ranges
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs import checks, names
from logprobe.inputs.cells import (
    CellNotes,
    column_numbers,
    column_texts,
    fault_of,
    holds_ids,
    holds_strings,
    is_stimulus,
    mask_column,
    parse_ids,
)
from logprobe.inputs.columns import Use, are_answers, infer_roles, resolve_context, template_columns
from logprobe.inputs.conversations import Conversation, are_conversations, read_conversations
from logprobe.inputs.grouping import Grouping, grouping_of, one_for_each_group
from logprobe.inputs.joining import Regions, join_regions, marked_regions
from logprobe.inputs.roles import ContextTemplate, Roles
from logprobe.io.columns import free_name, listed
from logprobe.io.table import Table, make_column


@dataclass(frozen=True)
class Arrangement:
    """With several text columns, a row's texts follow one another."""

    table: Table
    roles: Roles
    given: tuple[Table, Roles]  # from which it was made, so that a verb can arrange them again for its own use
    row: Ints  # each text's first
    column: Ints  # each text's, among the text columns
    contexts: list[list[str]]  # for each context column, each text's
    strings: list[str] = field(default_factory=list)  # unless the texts are joined from rows, or conversations
    parts: Regions | None = None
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

    def place(self, text: int) -> object:
        return self.table.place(self.row[text])


def arrange(table: Table, roles: Roles, quiet: bool = False) -> Arrangement:
    """Every role is decided. `quiet` is for a table whose notes have been given."""
    given = (table, roles)
    notes = CellNotes()
    table = _settled(table, roles, notes)
    is_template = not roles.column and roles.context_template is not None
    if not roles.column:
        table, roles = _with_context_as_text(table, roles)
    table, lists = _without_lists(table, roles)
    grouping = grouping_of(table, roles)
    n_columns = len(roles.column)
    row = np.repeat(grouping.firsts, n_columns)
    column = np.tile(np.arange(n_columns), len(grouping.firsts))
    texts = Arrangement(table, roles, given, row, column, contexts=[], lists=lists, original=grouping.original)
    if are_conversations(table.frame, roles):
        texts = replace(texts, conversations=read_conversations(table, roles))
    elif holds_ids(table.frame[roles.column[0]]):
        texts = _as_ids(texts)
    else:
        cells = [column_texts(table, name, roles.as_typed or is_template) for name in roles.column]
        texts = _as_strings(texts, cells, grouping)
        if not (roles.as_typed or is_template):
            _check(texts, cells, grouping)
        texts = _before_ending(texts)
    if not quiet:
        for sentence in notes.sentences():
            warn(sentence)
    return texts


def arrange_for(
    source: Arrangement, use: Use, context: Any, as_typed: bool, key: Any = None
) -> tuple[Arrangement, Any]:
    """Return the texts as a verb takes them, and what is left of the `context` that was passed to it."""
    table, before = source.given
    roles, context = resolve_context(table, replace(before, as_typed=before.as_typed or as_typed), context, use)
    if use != "texts" or roles != before or not roles.column:
        roles = infer_roles(table, roles, use, key)
    return source if roles == before else arrange(table, roles, quiet=True), context


def allows_word_boundary(source: Arrangement) -> bool:
    """Whether the word-boundary correction can apply. SyntaxGym's predictions rest on plain surprisal."""
    is_suite = source.table.presets is not None and bool(source.table.presets.suites)
    return not is_suite and source.conversations is None and source.ids is None


def is_study(source: Arrangement) -> bool:
    """Whether the texts are words or regions, or the stimuli of an experiment."""
    table = source.table
    if not allows_word_boundary(source):
        return False
    if source.parts is not None or source.positions is not None:
        return True
    first = source.strings[:200]
    if table.plain or 2 * sum(map(is_stimulus, first)) <= len(first):
        return False
    others = table.frame.head(1000).drop(columns=[*source.roles.column, *source.roles.context_column])
    others = others.drop(columns=[table.file_column], errors="ignore")
    is_named = any(names.called(pattern, others) for pattern in (names.ITEM, names.CONDITION, names.TIME))
    n_factors = sum(
        1 < column.dropna().astype(str).nunique() < len(others) for _, column in others.iloc[:, :50].items()
    )
    is_word = bool(source.contexts) and names.is_called(names.WORD, source.roles.column[0])
    return (
        is_named
        or is_word
        or (not are_answers(source.roles.column) and (len(source.roles.column) > 1 or n_factors > 1))
    )


def keeps_whitespace(table: Table, roles: Roles) -> bool:
    """Whether a text and its context are joined as they are. In a grid of cells, or among pieces, it is a slip."""
    return not (roles.has_pieces or (table.has_cells and not roles.as_typed))


def _settled(table: Table, roles: Roles, notes: CellNotes) -> Table:
    """Act on the reader's doubts about the cells that will be used. Those that are only carried stay as typed."""
    scored = {*roles.column, *roles.context_column, *template_columns(table, roles).values(), roles.ending}
    used = {*scored, *roles.group, *roles.orders, *roles.position}
    refused = {"fault": used, "ambiguous": () if roles.as_typed else scored, "missing": ()}
    missing: dict[Any, list[int]] = {}
    for row, doubt in table.doubts:
        if doubt.column in refused[doubt.effect]:
            raise fault_of(doubt).at(table.place(row))
        if doubt.effect == "missing" and doubt.column in scored:
            missing.setdefault(doubt.column, []).append(row)
            notes.add(doubt, [table.place(row)])
    frame = table.frame.copy(deep=False)
    for name, rows in missing.items():
        frame[name] = frame[name].mask(np.isin(np.arange(len(frame)), rows))
    return replace(table, frame=frame, doubts=[])


def _with_context_as_text(table: Table, roles: Roles) -> tuple[Table, Roles]:
    """A filled template gets a column of its own. Of context columns, the last becomes the text."""
    if roles.context_template is None:
        return table, replace(roles, column=roles.context_column[-1:], context_column=roles.context_column[:-1])
    name = free_name("prompt", table.frame.columns)
    prompts = make_column(_from_template(table, roles, np.arange(len(table.frame))))
    table = replace(table, frame=table.frame.assign(**{name: prompts.array}), has_cells=False)
    return table, replace(roles, column=[name], context_template=None)


def _without_lists(table: Table, roles: Roles) -> tuple[Table, Lists | None]:
    used = dict.fromkeys([*roles.column, *roles.context_column, *template_columns(table, roles).values()])
    lists = [name for name in used if holds_strings(table.frame[name])]
    if not lists:
        return table, None
    if len(lists) > 1 or len(roles.column) > 1:
        raise LogprobeError(f"{lists[0]!r} holds lists of texts. Name one text column, and only one that has lists.")
    roles.check_whole("Each text of a list")
    return one_row_for_each_string(table, lists[0])


def _from_template(table: Table, roles: Roles, rows: Ints) -> list[str]:
    template = ContextTemplate.parse(roles.context_template)
    cells = {
        name: column_texts(table, column, roles.as_typed) for name, column in template_columns(table, roles).items()
    }
    return [template.filled({name: own[row] for name, own in cells.items()}) for row in rows.tolist()]


def _as_strings(texts: Arrangement, cells: list[list[str]], grouping: Grouping) -> Arrangement:
    table = texts.table
    roles = texts.roles
    contexts = [_contexts_in(table, roles, name, grouping) for name in roles.context_column]
    if roles.context_template is not None:
        contexts = [_from_template(table, roles, grouping.firsts)]
    elif "context_column" in roles.inferred and len(cells) > 1 and not roles.grouped:
        contexts = [_unless_repeated(own, cells) for own in contexts]
    texts = replace(texts, contexts=[[cell for cell in own for _ in cells] for own in contexts])
    if roles.grouped:
        return _in_groups(texts, cells, grouping)
    return _by_row(texts, cells)


def _contexts_in(table: Table, roles: Roles, name: Any, grouping: Grouping) -> list[str]:
    cells = column_texts(table, name, roles.as_typed)
    return cells if keeps_whitespace(table, roles) else one_for_each_group(table, name, cells, grouping)


def _unless_repeated(prompts: list[str], cells: list[list[str]]) -> list[str]:
    """Some rows of preference data repeat their prompt at the start of both texts."""
    rows = zip(prompts, zip(*cells, strict=True), strict=True)
    return ["" if all(text.lstrip().startswith(prompt.strip()) for text in own) else prompt for prompt, own in rows]


def _before_ending(texts: Arrangement) -> Arrangement:
    """Where the text columns hold beginnings, those are the last of the contexts, and their ending is scored."""
    if texts.roles.ending is None:
        return texts
    endings = column_texts(texts.table, texts.roles.ending, as_typed=False)
    return replace(texts, contexts=[*texts.contexts, texts.strings], strings=[endings[row] for row in texts.row])


def _as_ids(texts: Arrangement) -> Arrangement:
    table = texts.table
    roles = texts.roles
    roles.check_whole("A list of token ids")
    roles.check_no_template("A list of token ids")

    def column(name: Any) -> list[Ints]:
        mask = mask_column(table.frame.columns, name)
        masks = [None] * len(table.frame) if mask is None else table.frame[mask]
        cells = enumerate(zip(table.frame[name], masks, strict=True))
        return [parse_ids(cell, f"{table.place(row)}: {name!r}", own) for row, (cell, own) in cells]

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
    parts = Regions(strings, bounds_of(sizes), rows, grouping.numbers[index])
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
        columns = roles.position * (len(cells) // len(roles.position))
        return replace(
            texts, positions=np.column_stack([column_numbers(texts.table, name) for name in columns]).ravel()
        )
    return texts


def _check(texts: Arrangement, cells: list[list[str]], grouping: Grouping) -> None:
    table = texts.table
    roles = texts.roles
    checks.check_header(table, roles)
    if table.plain and table.encoding is None:  # they were typed on the command line
        checks.check_file_names(texts.strings, "The text")
    if texts.lists is None:
        checks.check_word_table(table, roles, grouping, cells[0])
    if texts.positions is not None:
        checks.check_one_position(table, roles, texts.strings, texts.positions)
    for contexts in texts.contexts:
        checks.check_encoding(contexts, texts.place)
    if table.presets is None:  # the words of a treebank are what they are
        checks.check_stimuli(_stimuli(texts))


def _stimuli(texts: Arrangement) -> checks.Stimuli:
    frame = texts.table.frame
    roles = texts.roles
    strings = texts.strings
    if (parts := texts.parts) is not None:
        edges = zip(parts.bounds[:-1].tolist(), parts.bounds[1:].tolist(), strict=True)
        strings = [" ".join(filter(None, parts.strings[first:stop])) for first, stop in edges]
    item = None
    is_sides = len(roles.column) > 1 and not are_answers(roles.column)
    if is_sides:
        item = np.arange(len(strings)) // len(roles.column)
    elif texts.lists is None and len(items := names.called(names.ITEM, frame.columns.drop(roles.column))) == 1:
        item = pd.factorize(frame[items[0]].iloc[texts.row].astype(str))[0]
    is_named = names.is_called(names.STIMULUS, roles.column[0]) or bool(names.called(names.CONDITION, frame.columns))
    is_design = (is_sides or item is not None or is_named) and not are_answers(roles.column)
    has_regions = parts is not None or are_answers(roles.column)
    return checks.Stimuli(strings, texts.place, item, is_design, bool(texts.contexts), has_regions)


@dataclass(frozen=True)
class Lists:
    table: Table  # as it was read
    row: Ints  # of that table, for each row of the longer one


def one_row_for_each_string(table: Table, name: Any) -> tuple[Table, Lists]:
    """The column `name` then holds one string, and a new column `choice` its place in its list, from 0."""
    cells = table.frame[name].tolist()
    for number, cell in enumerate(cells):
        if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
            raise LogprobeError(
                f"{table.place(number)}: {name!r} is not a list of texts, as it is in other rows. Correct it."
            )
    sizes = np.array(list(map(len, cells)))
    row = owners(sizes)
    frame = table.frame.iloc[row].copy()
    frame[name] = make_column([each for cell in cells for each in cell]).array
    frame[free_name("choice", frame.columns)] = ranges(0, sizes)
    if not any(frame.index.names):
        frame = frame.reset_index(drop=True)
    firsts = bounds_of(sizes)
    origins = []
    for origin in table.origins:
        own = sizes[origin.first : origin.first + len(origin.numbers)]
        numbers = np.repeat(np.asarray(origin.numbers), own).tolist()
        origins.append(replace(origin, numbers=numbers, first=int(firsts[origin.first])))
    return replace(table, frame=frame, origins=origins), Lists(table, row)


class Texts:
    """What `logprobe.read` returns: pass it where texts are wanted, and the table comes back with the scores.

    With several text columns, a row's texts follow one another.
    """

    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement = arrangement

    @property
    def table(self) -> pd.DataFrame:
        """The table as it was read."""
        return self._arrangement.table.frame.copy()

    def __len__(self) -> int:
        return len(self._arrangement.row)

    def __iter__(self) -> Iterator[Any]:
        """Each text, joined in the default way; or its messages, or its token ids."""
        if (parts := self._arrangement.parts) is not None:
            return iter(join_regions(parts, None)[0])
        if (conversations := self._arrangement.conversations) is not None:
            return (each.messages for each in conversations)
        if (ids := self._arrangement.ids) is not None:
            return (each.tolist() for each in ids)
        return iter(self._arrangement.strings)

    def __repr__(self) -> str:
        table = self._arrangement.table
        columns = listed(self._arrangement.roles.column)
        return f"Texts({len(self):,} from {columns} of {table.name}, {len(table.frame):,} rows)"


def arrangement_of(texts: Texts) -> Arrangement:
    return texts._arrangement
