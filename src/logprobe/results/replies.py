"""Saved replies of an API, with their log-probabilities, as the tables of scores."""

import math
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from logprobe.core.arrays import owners, ranges
from logprobe.core.errors import LogprobeError, first_line, warn
from logprobe.engine.protocol import SERVER_FLOOR
from logprobe.inputs.characters import Characters, spans_of_bytes, surplus_bytes
from logprobe.io.columns import field_at
from logprobe.io.options import ReadOptions
from logprobe.io.table import Table
from logprobe.io.tables import read_table
from logprobe.results.scores import Scores
from logprobe.results.tables import ScoredTokens, build_tables, outline_of
from logprobe.version import __version__

_FIX = "Ask for them with logprobs=True, and save the whole reply."
_UNKNOWN = ("source", "revision", "tokenizer", "context_length", "window", "stride", "bos", "start_token", "context")
_UNUSED = ("temperature", "mask_probability", "bias", "context_hash", "joiner")
# With these columns named, one reply is not taken for a list of its choices.
_READING = ReadOptions(named=("choices", "output", "logprobs"))


@dataclass
class _Answer:
    """One choice of one reply."""

    reply_id: Any
    index: int
    model: str
    text: str = ""  # as the reply gives it
    pieces: list[bytes] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[list[tuple[str, float]]] = field(default_factory=list)

    @property
    def spelled(self) -> str:
        """The text that the tokens spell."""
        return b"".join(self.pieces).decode(errors="replace")


def is_reply(path: Path) -> bool:
    """Return whether a file holds replies, with or without their log-probabilities."""
    if not path.is_file() or not {".json", ".jsonl", ".ndjson"} & set(path.suffixes):
        return False
    try:
        replies = _replies(read_table(path, _READING))
    except LogprobeError:
        return False
    return any(_is_choice(choice) for reply in replies[:20] for choice in _choices(reply))


def load_replies(path: Path) -> Scores:
    """Read a file of replies as scores, with a text for each choice of each reply."""
    table = read_table(path, _READING)
    answers: dict[Any, _Answer] = {}
    for row, reply in enumerate(_replies(table)):
        try:
            _add_answers(answers, row, reply)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            wording = "{place} is no reply with logprobs ({cause}). " + _FIX
            raise LogprobeError(wording, kind="bad reply", place=table.place(row), cause=first_line(error)) from None
    found = list(answers.values())
    if not any(answer.pieces for answer in found):
        raise LogprobeError(f"{path} holds no log-probabilities. {_FIX}", kind="no logprobs")
    _note_doubts(found)
    return _as_scores(path, found)


def _replies(table: Table) -> list[dict[str, Any]]:
    """Return the replies, out of the responses in which a batch job wraps them."""
    rows = table.frame.to_dict("records")
    filled = [{key: value for key, value in row.items() if isinstance(value, dict | list | str | int)} for row in rows]
    return [row | (field_at(row, ("response", "body")) or {}) for row in filled]


def _choices(reply: dict[str, Any]) -> list[Any]:
    """Return the choices of a chat or a completion, or the texts of the Responses API. Ollama's reply is its own."""
    if isinstance(reply.get("choices"), list):
        return reply["choices"]
    if isinstance(reply.get("output"), list):
        parts = (part for item in reply["output"] for part in field_at(item, ["content"]) or ())
        return [part | {"index": i} for i, part in enumerate(filter(_is_choice, parts))]
    return [reply]


def _is_choice(choice: Any) -> bool:
    return isinstance(choice, dict) and bool({"logprobs", "finish_reason"} & choice.keys())


def _add_answers(answers: dict[Any, _Answer], row: int, reply: dict[str, Any]) -> None:
    """Add a reply's choices to the answers. The chunks of a streamed reply make one answer."""
    reply_id = reply.get("custom_id", reply.get("id"))
    for number, choice in enumerate(_choices(reply)):
        index = choice.get("index", number)
        key = (reply_id, index) if "delta" in choice else (row, number, None)
        answer = answers.setdefault(key, _Answer(reply_id, index, str(reply.get("model", "an API"))))
        said = choice.get("message") or choice.get("delta") or {}
        written = said.get("content") or said.get("refusal") or choice.get("text") or choice.get("response")
        answer.text += written if isinstance(written, str) else ""
        for entry in _entries(choice.get("logprobs")):
            answer.pieces.append(_bytes(entry))
            answer.logprobs.append(_value(entry["logprob"]))
            alternatives = [(_label(each), _value(each["logprob"])) for each in entry.get("top_logprobs") or ()]
            answer.top.append([each for each in alternatives if not math.isnan(each[1])])


def _entries(logprobs: Any) -> list[dict[str, Any]]:
    """Return each token in the form that a chat reply gives it."""
    if not isinstance(logprobs, dict):
        return logprobs or []
    if "token_logprobs" not in logprobs:
        return logprobs.get("content") or logprobs.get("refusal") or []
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    entries = []
    for token, logprob, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True):
        likeliest = sorted((top or {}).items(), key=lambda each: -each[1])
        alternatives = [{"token": label, "logprob": value} for label, value in likeliest]
        entries.append({"token": token, "logprob": logprob, "top_logprobs": alternatives})
    return entries


def _bytes(entry: dict[str, Any]) -> bytes:
    if entry.get("bytes") is not None:
        return bytes(list(entry["bytes"]))
    token: str = entry["token"]
    if token.startswith("bytes:"):  # a piece of a character, with its bytes as \xe2
        return token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1")
    return token.encode()


def _label(entry: dict[str, Any]) -> str:
    return _bytes(entry).decode(errors="backslashreplace")


def _value(logprob: Any) -> float:
    if logprob is None:
        return math.nan
    if not isinstance(logprob, Real) or float(logprob) > 1e-3:
        raise ValueError(f"{logprob!r:.20} is no log-probability")
    return math.nan if float(logprob) <= SERVER_FLOOR else min(float(logprob), 0.0)


def _note_doubts(answers: list[_Answer]) -> None:
    if n_empty := sum(not answer.pieces for answer in answers):
        wording = "Log-probabilities are missing from {count:answer}, whose rows are null."
        warn(wording, kind="no logprobs", count=n_empty)
    if n_other := sum(answer.text.strip() not in answer.spelled for answer in answers if answer.pieces):
        wording = "The tokens of {count:answer} don't spell its text. What the tokens spell is shown."
        warn(wording, kind="other spelling", count=n_other)
    if len(models := {answer.model for answer in answers if answer.pieces}) > 1:
        wording = "The summary pools the replies of {count} models. The column 'model' tells them apart."
        warn(wording, kind="several models", count=len(models))


def _as_scores(path: Path, answers: list[_Answer]) -> Scores:
    texts = [answer.spelled for answer in answers]
    start, end = np.concatenate([spans_of_bytes(answer.pieces) for answer in answers]).T
    counts = np.array([len(answer.pieces) for answer in answers])
    text = owners(counts)
    optional = {}
    if any(tops := [top for answer in answers for top in answer.top]):
        labels = [[label for label, _ in top] for top in tops]
        optional["top_tokens"] = pa.array(labels, pa.large_list(pa.large_string()))
        optional["top_logprobs"] = pa.array([[value for _, value in top] for top in tops], pa.large_list(pa.float64()))
    logprob = np.concatenate([answer.logprobs for answer in answers])
    no_ids = np.full(len(text), -1)
    tokens = ScoredTokens(text, no_ids, start, end, no_ids >= 0, logprob, pa.array(ranges(0, counts)), optional)
    surplus = surplus_bytes(texts, [sum(map(len, answer.pieces)) for answer in answers])
    outline = outline_of(Characters(texts, surplus=surplus), text, start, end, None)
    tables, totals = build_tables(outline, tokens, np.zeros_like(counts), "causal", "none")
    tables["texts"] = tables["texts"].assign(
        reply_id=[None if answer.reply_id is None else str(answer.reply_id) for answer in answers],
        choice=[answer.index for answer in answers],
        model=[answer.model for answer in answers],
    )
    models = dict.fromkeys(answer.model for answer in answers if answer.pieces)
    settings = dict.fromkeys([*_UNKNOWN, *_UNUSED]) | {
        "model": ", ".join(models),
        "source": str(path),
        "engine": "a saved reply",
        "kind": "causal",
        "method": "causal",
        "dtype": "as served",
        "device": "a server",
        "fingerprint": {"weights": None, "vocabulary": None},
        "select": "random",
        "seed": 0,
        "bias_scale": 1.0,
        "versions": {"logprobe": __version__},
    }
    return Scores(tables, totals.summary(), settings | dict.fromkeys(("eos", "chat", "word_boundary"), False))
