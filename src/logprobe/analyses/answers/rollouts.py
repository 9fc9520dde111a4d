"""Rollouts: the ids that a sampler was given and wrote, with its log-probabilities. Saved replies become them too."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.answers.sources import check_text_only
from logprobe.core.arrays import Bools, Floats, Ints
from logprobe.core.errors import LogprobeError, Place
from logprobe.engine.protocol import Backend
from logprobe.inputs.cells import BadCell, is_blank, is_ids, parse_ids, parse_rows
from logprobe.inputs.conversations import ChatColumns, as_list, is_conversation, parse_conversation, parse_prompt
from logprobe.inputs.replies import REPLY_COLUMNS, Answer, checked_logprob, holds_reply, read_answers
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.io.columns import field_at, free_name, listed
from logprobe.io.finding import find_files
from logprobe.io.options import ReadOptions
from logprobe.io.table import Table
from logprobe.io.tables import read_table

# Ours, then the names of TRL, verl and vLLM.
_PROMPTS = ("prompt_ids", "prompts", "prompt_token_ids")
_COMPLETIONS = ("completion_ids", "responses", "response_ids", "token_ids", "output_ids")
_LOGPROBS = ("logprobs", "sampling_per_token_logps", "rollout_log_probs", "response_logprobs", "rollout_logprobs")
_MASKS = ("completion_mask", "tool_mask", "env_mask", "response_mask", "loss_mask")  # 0 where the sampler didn't write
_QUESTIONS = ("messages", "prompt", "input", "question", "query")
_STRAY_BYTE = re.compile(rb"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Rollout:
    prompt: Ints
    completion: Ints
    logprobs: Floats  # the sampler's, or NaN for a token that is not compared
    place: Place
    fields: dict[str, Any]  # the user's own


def read_rollouts(source: Any) -> list[Rollout | Answer]:
    """Read and check all that needs no model. A saved reply gets its ids from `as_rollouts`."""
    found: list[Rollout | Answer] = []
    tables = list(_tables(source))
    for table in tables:
        rows = table.frame.to_dict("records")
        if any(map(holds_reply, rows[:20])):
            own: list[Any] = [answer for answer in read_answers(table) if answer.pieces]
        else:
            own = _parse_rollouts(table, rows)
        for each in own if len(tables) > 1 else ():
            each.fields[free_name("file", each.fields)] = table.name
        found += own
    if not any(np.isfinite(each.logprobs).any() for each in found):
        raise LogprobeError("The rollouts have no token with a log-probability. Give others.", kind="no logprobs")
    return found


def _tables(source: Any) -> Iterator[Table]:
    """Yield each file's table, or that of a batch as a trainer holds it: a dict of tensors or of lists."""
    reading = ReadOptions(named=(*REPLY_COLUMNS, *_LOGPROBS))
    if isinstance(source, Mapping):
        lists = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in source.items()}
        source = [dict(source)]
        if batch := next((lists[name] for name in _COMPLETIONS if name in lists and not is_ids(lists[name])), None):
            lists = {name: each for name, each in lists.items() if isinstance(each, list) and len(each) == len(batch)}
            source = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(each, str | os.PathLike) for each in sources):
        yield read_table(source, reading)
        return
    for pattern in sources:
        yield from (read_table(path, reading) for path in find_files(os.fspath(pattern), wants_table=True))


def _parse_rollouts(table: Table, rows: list[dict[str, Any]]) -> list[Rollout]:
    names = []
    for known in (_PROMPTS, _COMPLETIONS, _LOGPROBS):
        if (name := next((name for name in known if name in table.frame), None)) is None:
            wording = (
                "{table} has no {wanted!r}, only {columns}. Give a rollout prompt_ids, completion_ids and logprobs."
            )
            columns = listed(table.frame.columns)
            raise LogprobeError(wording, kind="no such column", table=table.name, wanted=known[0], columns=columns)
        names.append(name)
    if all(dtype.kind in "if" for dtype in table.frame.dtypes):  # one rollout's equal lists were read as columns
        rows = [table.frame.to_dict("list")]
    parsed = parse_rows(lambda row: _parse_row(row, *names), rows, table)
    labels = ({key: cell for key, cell in row.items() if key not in names} for row in rows)
    return [Rollout(*own, table.place(i), label) for i, (own, label) in enumerate(zip(parsed, labels, strict=True))]


def _parse_row(row: dict[str, Any], *names: str) -> tuple[Ints, Ints, Floats]:
    """Return the ids and the values without their padding. What a tool wrote stays as context, and is not compared."""
    lists = []
    for name in names:
        if (cell := _as_list(row[name])) is None:
            raise BadCell("{subject} has no list in {name!r}. Give it one, or leave the rollout out.", name=name)
        lists.append(cell)
    prompt, completion, values = lists
    if len(values) != len(completion):
        wording = "{subject} has {n_ids:,} ids in {names[1]!r} and {n:,} values in {names[2]!r}. Give one for each."
        raise BadCell(wording, n_ids=len(completion), n=len(values), names=names)
    is_seen = _mask(row, "attention_mask", len(prompt) + len(completion))
    is_written = np.all([is_seen[len(prompt) :], *(_mask(row, name, len(completion)) for name in _MASKS)], 0)
    is_seen[: len(prompt)] &= _mask(row, "prompt_mask", len(prompt))
    stop = np.flatnonzero(is_written).max(initial=-1) + 1
    try:
        values = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in values]  # as TRL's are
        logprobs = [checked_logprob(each if kept else None) for each, kept in zip(values, is_written, strict=True)]
    except ValueError as error:
        wording = "{subject}: in {name!r}, {cause}. Give natural logarithms, which are 0 or less."
        raise BadCell(wording, name=names[2], cause=str(error)) from None
    seen = [number for number, kept in zip(prompt, is_seen, strict=False) if kept]
    return parse_ids(seen), parse_ids(completion[:stop]), np.array(logprobs[:stop], float)


def _as_list(cell: Any) -> list[Any] | None:
    return as_list(cell.tolist() if hasattr(cell, "tolist") else cell)


def _mask(row: dict[str, Any], name: str, length: int) -> Bools:
    if is_blank(row.get(name)):
        return np.ones(length, bool)
    mask = _as_list(row[name])
    if mask is None or len(mask) != length or not all(each in (0, 1) for each in mask):
        wording = "{subject}: {name!r} is not a 0 or a 1 for each of {length:,} ids. Correct it."
        raise BadCell(wording, name=name, length=length)
    return np.array(mask, bool)


def as_rollouts(found: list[Rollout | Answer], backend: Backend) -> list[Rollout]:
    """Give saved replies the model's ids, and refuse any rollout that the model can't take."""
    ids_by_bytes = cache(lambda: _ids_by_bytes(backend.vocabulary))
    rollouts = []
    for each in found:
        if isinstance(each, Answer):
            each = _rollout_of_reply(each, ids_by_bytes(), backend)
        _check(each, backend)
        rollouts.append(each)
    return rollouts


def _ids_by_bytes(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Return each token's id. Of two that read alike the later wins, since a token for any single byte comes early."""
    labels = (label.encode() for label in vocabulary.labels(np.arange(vocabulary.size)))
    spelled = (_STRAY_BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), label) for label in labels)
    by_number = {b"token_id:%d" % number: number for number in range(vocabulary.size)}  # as vLLM may write them
    return by_number | {piece: number for number, piece in enumerate(spelled)}


def _ids_of_reply(answer: Answer, ids_by_bytes: dict[bytes, int], model: str) -> Ints:
    ids = []
    follows_gap = False
    for given, piece, logprob in zip(answer.ids, answer.pieces, answer.logprobs, strict=True):
        known = ids_by_bytes.get(piece)
        token = piece.decode(errors="replace")
        if given is None and known is None:
            wording = "{subject} has the token {token!r}, which {model} lacks. Replay it on the model that wrote it."
            raise BadCell(wording, token=token, model=model)
        if given not in (None, known) and not (piece.isascii() or follows_gap):
            wording = "{subject} gives only the last id of {token!r}. Ask llama-server's /completion for return_tokens."
            raise BadCell(wording, token=token)
        ids.append(known if given is None else given)
        follows_gap = bool(np.isnan(logprob))
    return parse_ids(ids)


def _rollout_of_reply(answer: Answer, ids_by_bytes: dict[bytes, int], backend: Backend) -> Rollout:
    try:
        ids = _ids_of_reply(answer, ids_by_bytes, backend.name)
        return Rollout(_prompt_of_reply(answer, backend), ids, np.array(answer.logprobs), answer.place, answer.fields)
    except BadCell as error:
        error.place = error.details["subject"] = answer.place
        raise


def _prompt_of_reply(answer: Answer, backend: Backend) -> Ints:
    """Return the ids that a server made of the request, which the user has saved beside the reply."""
    vocabulary = backend.vocabulary
    fields = dict(answer.fields)
    for request in (field_at(fields, path) for path in (["request"], ["request", "body"], ["body"])):
        fields |= request if isinstance(request, Mapping) else {}
    name = next((name for name in (*_PROMPTS, *_QUESTIONS) if not is_blank(fields.get(name))), None)
    is_echo = np.isnan(answer.logprobs[0]) and not answer.is_chat and not answer.top[0]  # it begins with its prompt
    if is_echo:
        return np.empty(0, np.int64)
    if name is None:
        wording = "{subject} has a reply without its request. Save the 'messages' or the 'prompt' beside each reply."
        raise BadCell(wording)
    asked = fields[name]
    if is_ids(asked):
        return parse_ids(asked)
    if answer.is_chat or is_conversation(asked):
        columns = ChatColumns.among(fields, [name], [], infers=False)
        conversation = parse_conversation(parse_prompt(asked), fields, columns)
        check_text_only(conversation)
        string, _ = vocabulary.chat_template(backend.name).prompt(conversation, answer.place)
        return vocabulary.tokenize([string.rstrip(" ")], markers=True).ids
    if not isinstance(asked, str):
        raise BadCell("{subject}: {name!r} is no text, messages or token ids. Correct it.", name=name)
    return np.array([*vocabulary.prefix, *vocabulary.tokenize([asked], markers=True).ids], np.int64)


def _check(rollout: Rollout, backend: Backend) -> None:
    ids = np.append(rollout.prompt, rollout.completion)
    size = min(backend.n_logits, backend.n_embeddings or backend.n_logits)
    facts: dict[str, Any] = {"place": rollout.place, "model": backend.name}
    if ids.max(initial=0) >= size:
        wording = "{place:capital} has the id {id:,}, and {model} has only {size:,} tokens. Use the model that sampled."
        raise LogprobeError(wording, kind="unknown id", id=ids.max(), size=size, **facts)
    if len(ids) > (backend.context_length or len(ids)):
        wording = "{place:capital} has {count:token}, and {model} takes {limit:,}. Shorten it, or raise context_length."
        raise LogprobeError(wording, kind="too long", count=len(ids), limit=backend.context_length, **facts)
    if not len(rollout.prompt) and pd.notna(rollout.logprobs[:1]).any():
        wording = (
            "{place:capital} has no prompt, so its first token follows nothing. Give the ids that the sampler saw."
        )
        raise LogprobeError(wording, kind="no prompt", **facts)
