"""`Documents`, the one form in which every verb takes its input, and how it is made from what a caller passed."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, owners
from logprobe.core.errors import LogprobeError, LogprobeWarning, Place, check_unicode
from logprobe.inputs import checks
from logprobe.inputs.arrangement import Arrangement, Texts, arrange_for, arrangement_of, keeps_whitespace
from logprobe.inputs.cells import FIRST_CELLS, BadCell, as_id_lists, parse_ids, parse_items
from logprobe.inputs.columns import Use
from logprobe.inputs.conversations import (
    Conversation,
    check_has_turns,
    is_conversation,
    is_turn,
    parse_messages,
    parse_prompt,
    parse_reply,
    prepend_prompt,
)
from logprobe.inputs.joining import before_blank, join_regions, separator
from logprobe.inputs.media import NO_MEDIA, Attached, GivenMedia, describe_media, find_media
from logprobe.inputs.roles import ContextTemplate
from logprobe.inputs.words import RegionSpans, counted_words, is_spaced_by_hand
from logprobe.io.frames import restore_integers


@dataclass(frozen=True)
class Documents:
    """A batch of documents, held in columns that have one entry for each.

    The documents are all strings, all conversations or all token ids. For the last two, `texts` is empty until a
    model's chat template or tokenizer has spelled them out.
    """

    texts: list[str]
    leads: list[str] | None = None  # all that stands before each text: its context, and the separator after that
    settings: dict[str, Any] = field(default_factory=dict)  # what a result records about its input
    source: Arrangement | None = None  # the user's rows, and each text's place in its file
    parts: RegionSpans | None = None
    conversations: list[Conversation] | None = None
    ids: list[Ints] | None = None
    context_ids: list[Ints] | None = None
    contexts: list[str] | None = None  # the leads without their separators
    as_typed: bool = False
    first_id: int = 0  # how many documents of the input come before this batch
    media: list[Attached] | None = None  # the images and recordings before each text

    @property
    def n_texts(self) -> int:
        return len(self.conversations or self.ids or self.texts)

    @property
    def has_context(self) -> bool:
        """Tell whether the texts are given with contexts, though some or all may be empty."""
        if self.media is not None:
            return True
        if self.leads is not None:
            return any(self.leads) or self.settings.get("context") != ""
        return self.context_ids is not None or self.conversations is not None

    def place(self, text: int, unit: str = "text") -> Place:
        """Return the place of one of these texts in the whole input, for a message."""
        return Place(unit, self.first_id + int(text))

    def note(self, kind: str, wording: str, texts: list[int] | Ints, **fields: Any) -> LogprobeWarning:
        """Return a note on some of these texts, with the place of the first and their count."""
        return LogprobeWarning(wording, kind=kind, place=self.place(texts[0]), count=len(texts), **fields)

    def without_contexts(self) -> "Documents":
        """Return the texts with nothing before them. Conversations keep their prompts."""
        return replace(self, leads=None, contexts=None, context_ids=None, media=None)

    def text_only(self, verb: str) -> "Documents":
        """Return these documents for a verb that can't show a model images or recordings, or refuse those."""
        if self.media is not None:
            raise LogprobeError(f"{verb} takes text alone. Leave out the images and recordings.", kind="text only")
        return self

    def take(self, indices: Sequence[int]) -> "Documents":
        """Return some of the documents, without the user's rows. They are numbered on from the first of them."""
        columns = {name: getattr(self, name) for name in _COLUMNS}
        taken: Any = {name: column and [column[index] for index in indices] for name, column in columns.items()}
        if self.conversations is not None and not any(taken["media"] or ()):
            taken["media"] = None
        first_id = self.first_id + int(next(iter(indices), 0))
        return replace(self, source=None, parts=None, first_id=first_id, **taken)


_COLUMNS = ("texts", "leads", "contexts", "conversations", "ids", "context_ids", "media")


def make_documents(
    given: object,
    context: object,
    joiner: str | None,
    as_typed: bool = False,
    use: Use = "texts",
    needs_turns: bool = True,
    media: GivenMedia = NO_MEDIA,
) -> Documents:
    """Return all that was passed as one batch, and check it. For pairs, the texts are good and bad in turn.

    Conversations without any assistant's turn are refused. For a part of an input, turn `needs_turns` off.
    """
    given, context = (list(each) if isinstance(each, Iterator) else each for each in (given, context))
    if isinstance(given, Texts):
        given, context = arrange_for(arrangement_of(given), use, context, bool(as_typed))
    documents = make_batch(given, context, joiner, as_typed)
    if documents.conversations is not None:
        if needs_turns and use != "prompts":
            check_has_turns(documents.conversations)
    elif documents.ids is None and not documents.as_typed:
        _check_slips(documents, context, use)
    return add_media(documents, media)


def add_media(documents: Documents, given: GivenMedia = NO_MEDIA) -> Documents:
    """Put before the texts the images and recordings of a verb's arguments, of their table and of their messages."""
    media, conversations = find_media(
        given, documents.source, documents.conversations, documents.n_texts, documents.first_id
    )
    return with_media(replace(documents, conversations=conversations), media)


def with_media(documents: Documents, media: list[Attached] | None) -> Documents:
    """Return the documents after media that have been read. Those are a part of the contexts' digest."""
    if media is None:
        return documents
    digests = [documents.settings.get("context_hash"), [[each.digest for each in own] for own in media]]
    about = {"context_hash": _hash(digests), "media": describe_media(media)}
    return replace(documents, media=media, settings=documents.settings | about)


def make_batch(
    given: Any, context: object, joiner: str | None, as_typed: bool, first_id: int = 0, like: Documents | None = None
) -> Documents:
    """Return the documents of an arrangement or of a caller's list, without the checks that need the whole input.

    A list is read as conversations or as ids if the batch that it is `like` was.
    """
    if joiner is not None and not isinstance(joiner, str):
        raise LogprobeError("joiner must be a string, not {given!r}.", kind="bad value", option="joiner", given=joiner)
    source = given if isinstance(given, Arrangement) else None
    shown = context if context is None or isinstance(context, str) else "one for each text"
    settings: dict[str, Any] = {"context": shown, "joiner": joiner} | input_settings(source)
    as_typed = bool(as_typed) if source is None else source.roles.as_typed
    empty = Documents([], settings=settings, source=source, as_typed=as_typed, first_id=first_id)

    if (conversations := _as_conversations(given, context, first_id, like)) is not None:
        whole = (json.dumps([each.messages, each.tools], ensure_ascii=False, default=str) for each in conversations)
        check_unicode(whole, "conversation", first=first_id)
        settings["context_hash"] = _hash(list(map(_unscored, conversations)))
        return replace(empty, conversations=conversations)

    if (ids := _as_ids(given, first_id, like)) is not None:
        context_ids = _context_ids(context, source, len(ids))
        settings["context_hash"] = context_ids and _hash([each.tolist() for each in context_ids])
        return replace(empty, ids=ids, context_ids=context_ids)

    texts, spans = (as_strings(given, "texts", first_id), None) if source is None else _join(source, joiner)
    contexts = [] if source is None else source.contexts
    if context is not None:
        own = [context] * len(texts) if isinstance(context, str) else as_strings(context, "context")
        _check_count(len(texts), len(own))
        contexts = [own, *contexts]
    return add_contexts(replace(empty, texts=texts, parts=spans), contexts, joiner)


def _check_slips(documents: Documents, context: object, use: Use) -> None:
    """Check strings and their joins for slips. A table's own cells have been checked as it was arranged."""
    place = documents.place if documents.source is None else documents.source.place
    if isinstance(context, str):
        checks.check_file_names([context], "The context")
    if documents.source is None:
        checks.check_file_names(documents.texts, "The text")
        item = np.arange(len(documents.texts)) // 2 if use == "pairs" else None
        checks.check_stimuli(checks.Stimuli(documents.texts, place, item, use == "pairs", context is not None))
    if use != "prompts":
        checks.check_blanks(documents.contexts or [], place)
        checks.check_doubled_joins(documents.leads or [], documents.texts, place)


def documents_after(texts: list[str], leads: list[str]) -> Documents:
    """Return texts that follow their contexts as they are, with nothing between."""
    bare = Documents(texts, settings={"context": "one for each text", "joiner": ""}, as_typed=True)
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


# Strings


def as_strings(values: object, name: str, first_id: int = 0) -> list[str]:
    """Return a string or strings as a list. A missing value (None, NaN) is an empty string."""
    if isinstance(values, str):
        return [values]
    is_table = hasattr(type(values), "columns") or hasattr(values, "column_names") or isinstance(values, pd.DataFrame)
    if not isinstance(values, Iterable) or isinstance(values, bytes | Mapping | set) or is_table:
        raise LogprobeError(
            f"{name} must be a string or a list of strings, not a {type(values).__name__}. "
            "For a file or a table, use logprobe.read.",
            kind="bad value",
            option=name,
        )
    return parse_items(_as_string, values, name, first_id)


def _as_string(value: Any) -> str:
    if not isinstance(value, str) and pd.isna(value) is not True:
        raise BadCell("{subject} is a {type}, not a string. Convert it with str().", type=type(value).__name__)
    return value if isinstance(value, str) else ""


def _join(source: Arrangement, joiner: str | None) -> tuple[list[str], RegionSpans | None]:
    """Return a table's texts, and where its regions lie in them."""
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


def add_contexts(documents: Documents, contexts: list[list[str]], joiner: str | None) -> Documents:
    """Put contexts before the texts. `contexts` has a list for each piece of a context, with each text's string."""
    check_unicode(documents.texts, first=documents.first_id)
    if not contexts:
        return replace(documents, settings=documents.settings | {"context_hash": None})
    whole = []
    leads = []
    for text, *pieces in zip(documents.texts, *contexts, strict=True):
        context = ""
        for piece in pieces:
            context += separator(context, piece, joiner) + piece
        before = None if documents.as_typed else before_blank(context)
        if before is not None:
            context = before.rstrip(" ")
        touches_blank = before == context and joiner is None  # as in "foot___"
        whole.append(context)
        leads.append(context if touches_blank else context + separator(context, text, joiner))
    check_unicode(leads, what="The context of {place}", first=documents.first_id)
    settings = documents.settings | {"context_hash": _hash(leads) if any(leads) else None}
    return replace(documents, leads=leads, settings=settings, contexts=whole)


# Conversations


def as_items(given: Any) -> list[Any] | None:
    """Return the items of a list, or a list of the one string or conversation. Return None for anything else."""
    if isinstance(given, str) or (isinstance(given, list | tuple) and is_conversation(given)):
        return [given]
    is_sequence = isinstance(given, Sequence | pd.Series) or (isinstance(given, np.ndarray) and given.ndim)
    return list(given) if is_sequence and not isinstance(given, bytes) else None


def has_messages(items: list[Any] | None) -> bool:
    """Tell whether the items are conversations. A string stays a text here, even if it is the JSON of messages."""
    return any(not isinstance(item, str) and is_conversation(item) for item in (items or [])[:FIRST_CELLS])


def _as_conversations(given: Any, context: object, first_id: int, like: Documents | None) -> list[Conversation] | None:
    prompts = as_items(context)
    if isinstance(given, Arrangement) and given.conversations is not None:
        conversations = given.conversations
    else:
        items = given.strings if isinstance(given, Arrangement) else as_items(given)
        if items is None or not (has_messages(items) or has_messages(prompts) or (like and like.conversations)):
            return None
        parse = parse_reply if has_messages(prompts) else parse_messages
        conversations = list(map(Conversation, parse_items(parse, restore_integers(items), "texts", first_id)))
    if prompts is None:
        return conversations
    if isinstance(context, str) or is_conversation(context):
        prompts *= len(conversations)
    return add_prompts(conversations, prompts)


def add_prompts(conversations: list[Conversation], prompts: list[Any]) -> list[Conversation]:
    """Put a prompt, which is a string or messages, before each conversation."""
    _check_count(len(conversations), len(prompts))
    for prompt, each in zip(prompts, conversations, strict=True):
        is_whole = bool(each.messages) and each.messages[0]["role"] != "assistant"
        if is_whole and isinstance(prompt, str) and prompt.strip() and prompt != each.messages[0]["content"]:
            wording = "A conversation carries its own context. Put yours in a system or user message."
            raise LogprobeError(wording, kind="conflicting options", option="context")
    pairs = zip(parse_items(parse_prompt, prompts, "context"), conversations, strict=True)
    return [replace(each, messages=prepend_prompt(prompt, each.messages)) for prompt, each in pairs]


def _unscored(conversation: Conversation) -> list[Any]:
    contents = [message["content"] for message in conversation.messages if not is_turn(message)]
    return contents + (conversation.tools or []) + list(conversation.options.items())


# Token ids


def _as_ids(given: Any, first_id: int, like: Documents | None) -> list[Ints] | None:
    if isinstance(given, Arrangement):
        return given.ids
    if like is not None and like.ids is not None:
        return parse_items(parse_ids, given, "texts", first_id)
    return as_id_lists(given, "texts", first_id)


def _context_ids(context: object, source: Arrangement | None, n_texts: int) -> list[Ints] | None:
    if context is None or (isinstance(context, str) and not context):
        return None if source is None else source.context_ids
    rows = as_id_lists(context, "context")
    if rows is None or (source is not None and source.context_ids):
        wording = "Texts that are token ids take one context, of token ids too. Tokenize it."
        raise LogprobeError(wording, kind="bad value", option="context")
    if len(rows) == 1:
        return rows * n_texts
    _check_count(n_texts, len(rows))
    return rows


def _check_count(n_texts: int, n_contexts: int) -> None:
    if n_contexts != n_texts:
        wording = "There are {n_texts:,} texts but {count:,} contexts. Give one string, or one for each text."
        raise LogprobeError(wording, kind="bad value", option="context", count=n_contexts, n_texts=n_texts)


def _hash(contexts: list[Any]) -> str:
    """Return a digest of the contexts. They are not stored, but two runs can be compared only if they had the same."""
    return hashlib.blake2b(json.dumps(contexts, default=str).encode(), digest_size=8).hexdigest()
