"""What a caller passed, as the strings to score and what goes before each."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.checks import check_unicode
from logprobe.errors import LogprobeError
from logprobe.ragged import Ints, owners
from logprobe.text.arrangement import Arrangement
from logprobe.text.chat import Conversation, conversation, is_conversation
from logprobe.text.joining import join, separator
from logprobe.text.texts import Texts, arrangement_of


@dataclass(frozen=True)
class Spans:
    """Where the user's rows or regions lie in the texts. An empty one has no width."""

    text: Ints
    start: Ints
    end: Ints


@dataclass(frozen=True)
class Passages:
    texts: list[str]
    leads: list[str] | None  # each text's context, with the separator after it
    settings: dict[str, Any]
    source: Arrangement | None = None
    parts: Spans | None = None
    conversations: list[Conversation] | None = None  # then the texts depend on the model's template


def passages_of(given: object, context: object, joiner: str | None) -> Passages:
    if joiner is not None and not isinstance(joiner, str):
        raise LogprobeError(f"joiner must be a string, not {joiner!r}.")
    shown = context if context is None or isinstance(context, str) else "one for each text"
    settings: dict[str, Any] = {"context": shown, "joiner": joiner}
    source = arrangement_of(given) if isinstance(given, Texts) else None
    if source is not None:
        settings["input"] = {"source": source.table.name} | asdict(source.roles)
    conversations = _conversations(given) if source is None else source.conversations
    if conversations is not None:
        if context is not None:
            raise LogprobeError("A conversation carries its own context. Put yours in a system or user message.")
        check_unicode(("".join(m["content"] for m in messages) for messages in conversations), "Conversation {}")
        prompts = [[m["content"] for m in messages if m["role"] != "assistant"] for messages in conversations]
        settings["context_hash"] = _hash(prompts)
        return Passages([], None, settings, source, conversations=conversations)

    spans = None
    contexts = []
    if source is None:
        texts = as_strings(given, "texts")
    else:
        texts, spans = _joined(source, joiner)
        contexts = source.contexts
    if context is not None:
        contexts = [_for_each(context, len(texts)), *contexts]
    check_unicode(texts)
    settings["context_hash"] = None
    if not contexts:
        return Passages(texts, None, settings, source, spans)
    leads = [_lead(before, text, joiner) for *before, text in zip(*contexts, texts, strict=True)]
    check_unicode(leads, "The context of text {}")
    if any(leads):
        settings["context_hash"] = _hash(leads)
    return Passages(texts, leads, settings, source, spans)


def _joined(source: Arrangement, joiner: str | None) -> tuple[list[str], Spans | None]:
    if (parts := source.parts) is not None:
        texts, starts = join(parts.strings, parts.bounds, joiner, parts.spaced)
        ends = starts + np.fromiter(map(len, parts.strings), np.int64)
        return texts, Spans(owners(np.diff(parts.bounds)), starts, ends)
    if source.contexts:
        return [text.strip() for text in source.strings], None
    return source.strings, None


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
    return hashlib.blake2b(json.dumps(contexts).encode(), digest_size=8).hexdigest()


def _conversations(given: object) -> list[Conversation] | None:
    """One list of messages, or a list of them. A string stays a text here, even if it is their JSON."""
    if not isinstance(given, list | tuple) or not given or isinstance(given[0], str):
        return None
    cells = [given] if is_conversation(given) else given
    return [conversation(cell, f"texts[{i}]") for i, cell in enumerate(cells)] if is_conversation(cells[0]) else None


def _for_each(context: object, n_texts: int) -> list[str]:
    contexts = [context] * n_texts if isinstance(context, str) else as_strings(context, "context")
    if len(contexts) != n_texts:
        raise LogprobeError(
            f"There are {n_texts:,} texts but {len(contexts):,} contexts. Give one string, or one for each text."
        )
    return contexts


def _lead(contexts: list[str], text: str, joiner: str | None) -> str:
    lead = ""
    for context in contexts:
        lead += separator(lead, context, joiner) + context
    return lead + separator(lead, text, joiner)
