"""What a caller passed, as the strings to score and what goes before each."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, owners
from logprobe.core.errors import LogprobeError, Place, check_unicode
from logprobe.inputs import checks
from logprobe.inputs.arrangement import Arrangement, Texts, arrange_for, arrangement_of, keeps_whitespace
from logprobe.inputs.cells import as_id_lists
from logprobe.inputs.columns import Use
from logprobe.inputs.conversations import (
    Conversation,
    is_conversation,
    is_turn,
    parse_messages,
    parse_prompt,
    parse_reply,
    prepend_prompt,
)
from logprobe.inputs.joining import before_blank, join_regions, separator
from logprobe.inputs.roles import ContextTemplate
from logprobe.inputs.words import counted_words, is_spaced_by_hand
from logprobe.io.frames import restore_integers


@dataclass(frozen=True)
class RegionSpans:
    """Where the user's rows or regions lie in the texts. An empty one has no width."""

    text: Ints
    start: Ints
    end: Ints


@dataclass(frozen=True)
class Documents:
    texts: list[str]
    leads: list[str] | None = None  # each text's context, with the separator after it
    settings: dict[str, Any] = field(default_factory=dict)
    source: Arrangement | None = None
    parts: RegionSpans | None = None
    conversations: list[Conversation] | None = None  # then the texts depend on the model's template
    ids: list[Ints] | None = None  # then they depend on its tokenizer
    context_ids: list[Ints] | None = None
    contexts: list[str] | None = None  # the leads without that separator
    as_typed: bool = False
    first_id: int = 0

    def place(self, text: int, unit: str = "text") -> Place:
        """Return the place of one of these texts in the whole input, for a message."""
        return Place(unit, self.first_id + int(text))

    def without_contexts(self) -> "Documents":
        """Return the texts with nothing before them. Conversations keep their prompts."""
        return replace(self, leads=None, contexts=None, context_ids=None)

    @property
    def n_texts(self) -> int:
        return len(self.conversations or self.ids or self.texts)

    @property
    def has_context(self) -> bool:
        """Whether the texts are given with contexts, though some or all may be empty."""
        if self.leads is not None:
            return any(self.leads) or self.settings.get("context") != ""
        return self.context_ids is not None or self.conversations is not None


def make_documents(
    given: object, context: object, joiner: str | None, as_typed: bool = False, use: Use = "texts"
) -> Documents:
    """For pairs, the texts are good and bad in turn."""
    given, context = (list(each) if isinstance(each, Iterator) else each for each in (given, context))
    if joiner is not None and not isinstance(joiner, str):
        raise LogprobeError(f"joiner must be a string, not {joiner!r}.")
    source = None
    if isinstance(given, Texts):
        source, context = arrange_for(arrangement_of(given), use, context, bool(as_typed))
        as_typed = source.roles.as_typed
    shown = context if context is None or isinstance(context, str) else "one for each text"
    settings: dict[str, Any] = {"context": shown, "joiner": joiner} | input_settings(source)
    bare = Documents([], None, settings, source, as_typed=bool(as_typed))
    if (conversations := _conversations(given, source, context)) is not None:
        _check_characters(conversations)
        settings["context_hash"] = _hash(list(map(_unscored, conversations)))
        return replace(bare, conversations=conversations)
    ids = as_id_lists(given, "texts") if source is None else source.ids
    if ids is not None:
        context_ids = _context_ids(context, source, len(ids))
        settings["context_hash"] = context_ids and _hash([each.tolist() for each in context_ids])
        return replace(bare, ids=ids, context_ids=context_ids)

    texts, spans = (as_strings(given, "texts"), None) if source is None else _joined(source, joiner)
    contexts = [] if source is None else source.contexts
    if context is not None:
        contexts = [_for_each(context, len(texts)), *contexts]
    passages = add_contexts(replace(bare, texts=texts, parts=spans), contexts, joiner)
    if not as_typed:
        _check(passages, context, use)
    return passages


def _check(passages: Documents, context: object, use: Use) -> None:
    """A table's own texts have been checked as it was read."""
    source = passages.source
    place: checks.Locate = "Text {}".format if source is None else source.place
    if isinstance(context, str):
        checks.check_file_names([context], "The context")
    if source is None:
        checks.check_file_names(passages.texts, "The text")
        item = np.arange(len(passages.texts)) // 2 if use == "pairs" else None
        checks.check_stimuli(checks.Stimuli(passages.texts, place, item, use == "pairs", context is not None))
    if use != "prompts":
        checks.check_blanks(passages.contexts or [], place)
        checks.check_doubled_joins(passages.leads or [], passages.texts, place)


def add_contexts(passages: Documents, contexts: list[list[str]], joiner: str | None) -> Documents:
    """`contexts` has, for each piece of a context, that of each text."""
    texts = passages.texts
    check_unicode(texts)
    if not contexts:
        return replace(passages, settings=passages.settings | {"context_hash": None})
    whole = [_whole_context(pieces, joiner) for pieces in zip(*contexts, strict=True)]
    leads = []
    for number, (context, text) in enumerate(zip(whole, texts, strict=True)):
        before = None if passages.as_typed else before_blank(context)
        if before is not None:
            whole[number] = context = before.rstrip(" ")
        touches_blank = before == context and joiner is None  # as in "foot___"
        leads.append(context if touches_blank else context + separator(context, text, joiner))
    check_unicode(leads, what="The context of {place}")
    settings = passages.settings | {"context_hash": _hash(leads) if any(leads) else None}
    return replace(passages, leads=leads, settings=settings, contexts=whole)


def documents_after(texts: list[str], leads: list[str]) -> Documents:
    """For texts that follow their contexts as they are, with nothing between."""
    bare = Documents(texts, None, {"context": "one for each text", "joiner": ""}, as_typed=True)
    return add_contexts(bare, [leads], "")


def documents_from_cells(
    texts: list[str],
    context_cells: list[list[str]],
    template: str | None,
    context: str | None,
    joiner: str | None,
    as_typed: bool,
) -> Documents:
    """Return the documents for cells that were read one record at a time. Nothing is checked for slips.

    `context_cells` has the cells of each context column, or of each name in the `template`.
    """
    if len(context_cells) > 1 or template is not None:  # whitespace around several pieces is a slip
        texts, *context_cells = ([cell.strip() for cell in cells] for cells in (texts, *context_cells))
    if template is not None:
        context_cells = [ContextTemplate.parse(template).fill(context_cells)]
    if context is not None:
        context_cells = [[context] * len(texts), *context_cells]
    settings = {"context": None, "joiner": joiner}
    return add_contexts(Documents(texts, settings=settings, as_typed=as_typed), context_cells, joiner)


def _joined(source: Arrangement, joiner: str | None) -> tuple[list[str], RegionSpans | None]:
    if (parts := source.parts) is not None:
        texts, starts = join_regions(parts, joiner)
        ends = starts + np.fromiter(map(len, parts.strings), np.int64)
        return texts, RegionSpans(owners(np.diff(parts.bounds)), starts, ends)
    texts = source.strings
    if source.contexts and not keeps_whitespace(source.table, source.roles):
        texts = [text.strip() for text in texts]
    if source.positions is not None and any(map(is_spaced_by_hand, texts)):
        return texts, RegionSpans(*counted_words(texts))
    return texts, None


def input_settings(source: Arrangement | None) -> dict[str, Any]:
    """Return what the settings say of a table and of how it was read."""
    if source is None:
        return {}
    about = {"source": source.table.name, "encoding": source.table.encoding} | asdict(source.roles)
    if source.original is not None:
        about["copies"] = True
    if (presets := source.table.presets) is not None:
        about["format"] = presets.format
        if presets.suites:
            about["predictions"] = {suite.name: [each.typed for each in suite.formulas] for suite in presets.suites}
    return {"input": about}


def as_strings(values: object, name: str) -> list[str]:
    """A string or strings as a list. A missing value (None, NaN) is an empty string."""
    if isinstance(values, str):
        return [values]
    is_table = hasattr(type(values), "columns") or hasattr(values, "column_names") or isinstance(values, pd.DataFrame)
    if not isinstance(values, Iterable) or isinstance(values, bytes | Mapping | set) or is_table:
        raise LogprobeError(
            f"{name} must be a string or a list of strings, not a {type(values).__name__}. "
            "For a file or a table, use logprobe.read."
        )
    strings = list(values)
    for i, value in enumerate(strings):
        if not isinstance(value, str):
            if pd.isna(value) is not True:
                raise LogprobeError(f"{name}[{i}] is a {type(value).__name__}, not a string. Convert it with str().")
            strings[i] = ""
    return strings


def _hash(contexts: list[Any]) -> str:
    """Contexts are not stored, but two runs can be compared only if they had the same."""
    return hashlib.blake2b(json.dumps(contexts, default=str).encode(), digest_size=8).hexdigest()


def as_items(given: Any) -> list[Any] | None:
    """The items of a list, or a list of the one string or conversation. None for anything else."""
    if isinstance(given, str) or (isinstance(given, list | tuple) and is_conversation(given)):
        return [given]
    is_sequence = isinstance(given, Sequence | pd.Series) or (isinstance(given, np.ndarray) and given.ndim)
    return list(given) if is_sequence and not isinstance(given, bytes) else None


def has_messages(cells: list[Any] | None) -> bool:
    """A string stays a text here, even if it is the JSON of messages."""
    return any(not isinstance(cell, str) and is_conversation(cell) for cell in (cells or [])[:20])


def _conversations(given: object, source: Arrangement | None, context: object) -> list[Conversation] | None:
    prompts = as_items(context)
    if source is not None and source.conversations is not None:
        conversations = source.conversations
    else:
        cells = as_items(given) if source is None else source.strings
        if cells is None or not (has_messages(cells) or has_messages(prompts)):
            return None
        read = parse_reply if has_messages(prompts) else parse_messages
        conversations = [Conversation(read(cell, f"texts[{i}]")) for i, cell in enumerate(restore_integers(cells))]
    if prompts is None:
        return conversations
    if isinstance(context, str) or is_conversation(context):
        prompts *= len(conversations)
    return add_prompts(conversations, prompts)


def add_prompts(conversations: list[Conversation], prompts: list[Any]) -> list[Conversation]:
    _check_count(len(conversations), len(prompts))
    prompted = []
    for i, (prompt, each) in enumerate(zip(prompts, conversations, strict=True)):
        is_whole = bool(each.messages) and each.messages[0]["role"] != "assistant"
        if is_whole and isinstance(prompt, str) and prompt.strip() and prompt != each.messages[0]["content"]:
            raise LogprobeError("A conversation carries its own context. Put yours in a system or user message.")
        prompted.append(replace(each, messages=prepend_prompt(parse_prompt(prompt, f"context[{i}]"), each.messages)))
    return prompted


def _check_characters(conversations: list[Conversation]) -> None:
    whole = (json.dumps([each.messages, each.tools], ensure_ascii=False, default=str) for each in conversations)
    check_unicode(whole, "conversation")


def _unscored(conversation: Conversation) -> list[Any]:
    contents = [message["content"] for message in conversation.messages if not is_turn(message)]
    return contents + (conversation.tools or []) + list(conversation.options.items())


def _context_ids(context: object, source: Arrangement | None, n_texts: int) -> list[Ints] | None:
    if context is None or (isinstance(context, str) and not context):
        return None if source is None else source.context_ids
    rows = as_id_lists(context, "context")
    if rows is None or (source is not None and source.context_ids):
        raise LogprobeError("Texts that are token ids take one context, of token ids too. Tokenize it.")
    if len(rows) == 1:
        return rows * n_texts
    _check_count(n_texts, len(rows))
    return rows


def _for_each(context: object, n_texts: int) -> list[str]:
    contexts = [context] * n_texts if isinstance(context, str) else as_strings(context, "context")
    _check_count(n_texts, len(contexts))
    return contexts


def _check_count(n_texts: int, n_contexts: int) -> None:
    if n_contexts != n_texts:
        raise LogprobeError(
            f"There are {n_texts:,} texts but {n_contexts:,} contexts. Give one string, or one for each text."
        )


def _whole_context(pieces: Iterable[str], joiner: str | None) -> str:
    context = ""
    for piece in pieces:
        context += separator(context, piece, joiner) + piece
    return context
