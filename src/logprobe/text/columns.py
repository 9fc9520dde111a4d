"""Which column holds the texts, if the user names none."""

from string import digits
from typing import Any

import pandas as pd

from logprobe.errors import LogprobeError, warn
from logprobe.files.columns import folded, is_usual_name, listed
from logprobe.files.table import Table
from logprobe.text.chat import is_conversation
from logprobe.text.chat_columns import REPLY_NAMES, holds_conversations
from logprobe.text.ids import holds_ids
from logprobe.text.words import UNSPACED

_SAMPLE = 200
_MANY = 10


def usual_columns(table: Table, taken: list[Any], groups: list[Any]) -> tuple[list[Any], list[Any]]:
    """The text column, and the context column if the rows are prompts and their completions."""
    if table.plain:
        return ["text"], []
    usual = {folded(name): name for name in table.frame.columns if name not in taken}
    has_completions = "text" not in usual and {"prompt", "completion"} <= usual.keys()
    try:
        name = text_column(table, taken, groups)
    except LogprobeError:
        if not has_completions:
            raise
        return [usual["completion"]], [usual["prompt"]]
    if has_completions and name == usual["prompt"]:  # as one wants for predicting a word
        warn(
            f"The texts are taken from the column {name!r} of {table.name}. To score each completion after its prompt, "
            f"give column={usual['completion']} context_column={name}."
        )
    return [name], []


def text_column(table: Table, taken: list[Any], groups: list[Any]) -> Any:
    """The only column that holds prose or has a usual name; failing that, the only one with letters in it.

    The pieces of a grouped text differ from row to row, and needn't be prose.
    """
    frame = table.frame
    source = table.name
    if (name := _structured(table, taken)) is not None:
        return name
    samples = {name: _sample(frame[name]) for name in frame.columns if name not in taken}
    lettered = [name for name, cells in samples.items() if _mostly(cells, _has_letters)]
    if groups:
        top = frame.head(10_000).astype(str)
        lettered = [name for name in lettered if top.groupby(groups)[name].nunique().max() > 1] or lettered
    likely = [name for name in lettered if is_usual_name(name) or (not groups and _mostly(samples[name], _is_prose))]
    candidates = likely or lettered or [name for name in samples if is_usual_name(name)]
    if len(unnumbered := [name for name in candidates if not _is_one_of_many(name, frame.columns)]) == 1:
        candidates = unnumbered
    if len(candidates) != 1:
        problem = f"could be any of {listed(candidates)}" if candidates else f"is none of {listed(frame.columns)}"
        raise LogprobeError(f"The text column of {source} {problem}. Name it with column=.")
    name = str(candidates[0])
    is_sentence = len(name.split()) > 1 and (len(name.split()) > 4 or name.endswith((".", "!")))
    like_its_cells = frame.shape[1] == 1 and _is_prose(name) == _mostly(samples[candidates[0]], _is_prose)
    if table.assumed_header and not is_usual_name(name) and (is_sentence or like_its_cells):
        raise LogprobeError(
            f"{source} seems to have no header: its first row holds {name[:60]!r}. "
            "Give header_row=0 if it has none, or else name the column with column=."
        )
    return candidates[0]


def _is_one_of_many(name: Any, columns: Any) -> bool:
    """As Answer_62 is among the completions of cloze norms."""
    stem = str(name).rstrip(digits)
    return stem != str(name) and sum(str(other).rstrip(digits) == stem for other in columns) >= _MANY


def _structured(table: Table, taken: list[Any]) -> Any:
    """The one column of conversations, or of the replies to a prompt of messages; or else of token ids alone."""
    frame = table.frame
    names = [name for name in frame.columns if name not in taken and frame[name].dtype.kind == "O"]
    chats = [name for name in names if holds_conversations(frame[name])]
    if any(folded(name) == "prompt" for name in chats):
        chats = [name for name in names if folded(name) in (*REPLY_NAMES, "messages")] or chats
    if len(chats) == 1 and not any(folded(name) == "text" for name in names):
        return chats[0]
    if not chats and all(holds_ids(frame[name]) for name in names):
        return next((name for name in names if folded(name) == "input ids"), None)
    return None


def _sample(column: pd.Series) -> list[Any]:
    cells = column.dropna()
    return [cell for cell in cells.iloc[:: max(1, len(cells) // _SAMPLE)] if not isinstance(cell, str) or cell.strip()]


def _mostly(cells: list[Any], test: Any) -> bool:
    return 2 * sum(map(test, cells)) > len(cells)


def _has_letters(cell: Any) -> bool:
    return any(map(str.isalpha, cell)) if isinstance(cell, str) else is_conversation(cell)


def _is_prose(cell: Any) -> bool:
    return not isinstance(cell, str) or " " in cell.strip() or UNSPACED.search(cell) is not None
