"""The two sides of each pair, good and bad in turn, each after the pair's prompt."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import pandas as pd

from logprobe.core.errors import LogprobeError, check_unicode
from logprobe.inputs.chat import Conversation, as_context, is_conversation
from logprobe.inputs.ids import is_ids, rows_of_ids
from logprobe.inputs.passages import Passages, as_strings, each_of, has_messages, passages_of
from logprobe.inputs.texts import Texts, arrangement_of

_PREFERENCE = re.compile(
    "chosen|rejected|prefer|winner|loser|accepted|declined|response|reply", re.IGNORECASE
)  # in a column's name


def paired(good: Any, bad: Any, context: Any, joiner: str | None, as_typed: bool) -> tuple[Passages, pd.DataFrame]:
    """Also the table that the results are attached to."""
    texts, frame = _from_table(good) if bad is None else _from_lists(good, bad)
    are_typed = any(arrangement_of(side).roles.as_typed for side in (good, bad) if isinstance(side, Texts))
    is_one = context is None or isinstance(context, str) or is_conversation(context) or is_ids(context)
    if not is_one:
        contexts = _side(context, "context")
        if len(contexts) != len(frame):
            raise LogprobeError(
                f"There are {len(frame):,} pairs but {len(contexts):,} contexts. Give one for each pair."
            )
        context = [before for before in contexts for _ in range(2)]
    passages = passages_of(texts, context, joiner, as_typed or are_typed, "pairs")
    if (conversations := passages.conversations) is not None:
        both = map(_from_where_they_part, conversations[::2], conversations[1::2])
        passages = replace(passages, conversations=list(chain.from_iterable(both)))
    return passages, frame


def are_preferences(passages: Passages) -> bool:
    """Whether the sides are whole answers, so that where one stops is part of what is judged.

    Without its end token, a text that is cut short would be likelier than the whole under every model.
    """
    columns = [] if passages.source is None else passages.source.roles.column
    if any(_PREFERENCE.search(str(name)) for name in columns):
        return True
    if passages.ids is not None:
        rows = (sorted(pair, key=len) for pair in zip(passages.ids[::2], passages.ids[1::2], strict=True))
        return any(0 < len(short) < len(long) and (long[: len(short)] == short).all() for short, long in rows)
    texts = [text.rstrip() for text in passages.texts]
    return any(_is_cut(*sorted(pair, key=len)) for pair in zip(texts[::2], texts[1::2], strict=True))


def _is_cut(short: str, long: str) -> bool:
    """Whether one text is the other cut short. "The cat" and "The cats" are a minimal pair."""
    if not short or short == long or not long.startswith(short):
        return False
    return not long[len(short) :].isalnum()


def _from_table(texts: Any) -> tuple[Texts, pd.DataFrame]:
    if not isinstance(texts, Texts) or len(arrangement_of(texts).roles.column) != 2:
        raise LogprobeError("Give the bad texts too, or read two columns: logprobe.read(…, column=[good, bad]).")
    source = arrangement_of(texts)
    frame = source.table.frame.iloc[source.row[::2]]
    if source.roles.grouped:
        frame = frame[source.roles.group].reset_index(drop=True)
    return texts, frame


def _from_lists(good: Any, bad: Any) -> tuple[list[Any], pd.DataFrame]:
    tables = [arrangement_of(side) for side in (good, bad) if isinstance(side, Texts)]
    if any(table.roles.context_column or len(table.roles.column) > 1 or table.conversations for table in tables):
        raise LogprobeError("Read both columns at once, and pass that alone: logprobe.read(…, column=[good, bad]).")
    goods = _side(good, "good")
    bads = _side(bad, "bad")
    if len(goods) != len(bads):
        raise LogprobeError(
            f"There are {len(goods):,} good texts but {len(bads):,} bad ones. Give one of each for a pair."
        )
    if isinstance(good, Texts):
        source = arrangement_of(good)
        frame = source.table.frame.iloc[source.row]
    else:
        frame = pd.DataFrame({"good": goods, "bad": bads})
    return [text for pair in zip(goods, bads, strict=True) for text in pair], frame


def _side(given: Any, name: str) -> list[Any]:
    if isinstance(given, Iterator | Texts):
        given = list(given)
    if has_messages(cells := each_of(given)):
        return list(cells or [])
    if (rows := rows_of_ids(given, name)) is not None:
        return [row.tolist() for row in rows]
    strings = as_strings(given, name)
    check_unicode(strings, what=name + "[{place.number}]")
    return strings


def _from_where_they_part(good: Conversation, bad: Conversation) -> list[Conversation]:
    """The turns that both have are their prompt. The last is an answer, even if it is the same."""
    n_shared = 0
    for own, other in zip(good.messages[:-1], bad.messages[:-1], strict=False):
        if own != other:
            break
        n_shared += 1
    prompt = list(map(as_context, good.messages[:n_shared]))
    return [replace(side, messages=prompt + side.messages[n_shared:]) for side in (good, bad)]
