"""A question's choices in one cell: as a list of strings, or as objects that also have labels or mark the right one."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from logprobe.inputs import names
from logprobe.inputs.cells import BadCell, first_cells, holds_strings, is_strings, text_of
from logprobe.inputs.conversations import is_conversation

_TEXT = re.compile(r"(?:(?:choice|option|answer) )?texts?|content|(?:choice|option|answer|ending|value)s?")
_LABEL = re.compile(r"(?:label|letter|key|id)s?")
_FLAG = re.compile(r"(?:is ?)?(?:correct|right|gold|true|answer)|labels")


class Choice(NamedTuple):
    text: str
    label: str = ""  # by which an answer may name it
    is_right: bool | None = None  # if its object says so


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def is_flag(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and value in (0, 1)


def parse_choices(cell: Any) -> list[Choice]:
    """Return the choices in a list of strings or of objects, or in one object.

    That object has a list for each field, or maps each label to its text, or each text to whether it is right.
    """
    if isinstance(cell, Mapping):
        fields = {key: value for key, value in cell.items() if value is not None}  # Arrow gives each row every key
        values = fields.values()
        if all(map(is_list, values)) and len(set(map(len, values))) < 2:
            cell = [dict(zip(fields, own, strict=True)) for own in zip(*values, strict=True)]
        elif all(isinstance(value, str) for value in values):
            return [Choice(text, str(label)) for label, text in fields.items()]
        elif all(map(is_flag, values)):
            return [Choice(str(text), "", bool(flag)) for text, flag in fields.items()]
    if not is_list(cell) or not len(cell) or any(map(is_list, cell)):
        raise BadCell("{subject} is no list of choices. Correct it.")
    return [_parse_object(each) if isinstance(each, Mapping) else Choice(text_of(each)) for each in cell]


def _parse_object(fields: Mapping[Any, Any]) -> Choice:
    texts = [fields[key] for key in names.called(_TEXT, fields) if isinstance(fields[key], str)]
    if len(texts) != 1:
        raise BadCell("{subject} has a choice whose text is not plain to see. Name that field, as in choices.text.")
    labels = [fields[key] for key in names.called(_LABEL, fields) if isinstance(fields[key], str | Real | np.bool_)]
    flags = [fields[key] for key in names.called(_FLAG, fields) if is_flag(fields[key])]
    flags += [label for label in labels if isinstance(label, bool | np.bool_)]
    return Choice(texts[0], text_of(labels[0]) if labels else "", bool(flags[0]) if flags else None)


def holds_objects(column: pd.Series) -> bool:
    """Tell whether a column holds choices that are no plain strings."""

    def are_choices(cell: Any) -> bool:
        if is_strings(cell) or is_conversation(cell):
            return False
        try:
            choices = parse_choices(cell)
        except BadCell:
            return False
        if len(choices) < 2 or names.is_called(names.CHOICES, column.name):
            return len(choices) > 1
        if isinstance(cell, Mapping):  # any record maps names to strings, but not letters
            return all(len(choice.label) < 3 for choice in choices)
        return isinstance(cell[0], Mapping)

    return column.dtype == object and any(map(are_choices, first_cells(column)))


def choice_columns(frame: pd.DataFrame, among: Any) -> list[Any]:
    """Return the columns of strings that are called as choices are: one of lists, or else one for each choice."""
    lists = [name for name in names.called(names.CHOICES, among) if holds_strings(frame[name])]
    columns = names.called(names.CHOICE, among)
    return lists[:1] or (columns if len(columns) > 1 else [])


def find_choices(frame: pd.DataFrame) -> list[Any]:
    """Return the column that has the choices as objects, or else those that have them as strings."""
    objects = [name for name in names.called(names.CHOICE_OBJECTS, frame.columns) if holds_objects(frame[name])]
    return objects[:1] or choice_columns(frame, frame.columns)
