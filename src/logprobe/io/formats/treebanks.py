"""Treebanks in CoNLL-U and CoNLL-X: a row for each word, spaced as the sentence was written."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from logprobe.core.errors import Place, first_line, optional_module, warn
from logprobe.io.formats.detection import CONLL
from logprobe.io.record import and_more
from logprobe.io.table import Presets, RowBuilder, Table

_U_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_X_FIELDS = ("id", "form", "lemma", "cpostag", "postag", "feats", "head", "deprel", "phead", "pdeprel")
_UNIVERSAL_TAG = re.compile(r"(?m)^\d+(\t[^\t\n]*){2}\t(NOUN|VERB|PUNCT|PRON|PROPN|ADP|AUX|INTJ)\t")
_PENN = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", "``": '"', "''": '"'}
_PIECE_OF_WORD = re.compile(r"TokenId=(\d+\.\d+)")  # as in Natural Stories, where pieces share a story and a zone
_OTHER_COLUMNS = "For other columns than CoNLL-U's or CoNLL-X's, read it as a table, with header_row=0 and column=."

Word = dict[str, Any]


def read_conll(text: str, name: str) -> Table:
    fields = _fields_of(text)
    rows = RowBuilder(name)
    gaps: list[str | None] = []
    says_spaces = "SpaceAfter=No" in text
    document = None
    last_gap = None
    miswritten = []
    for number, lines in enumerate(_split_sentences(text), 1):
        tokens, comments = _parse_sentence(lines, fields, rows)
        if any(line.startswith("# newdoc") for _, line in lines):
            document = comments.get("newdoc id", f"document at line {lines[0][0]}")
        words = _written_words(tokens, rows)
        written = comments.get("text")
        after = _gaps_in(written, words) if written else None
        if after is None:
            miswritten += [lines[0][0]] * bool(written)
            after = _annotated_gaps(words, says_spaces)
        for word, gap in zip(words, after, strict=True):
            cells = {"document": document, "sentence": number, "sent_id": comments.get("sent_id")}
            cells |= {"id": word["id"], "word": word["word"]} | {field: word.get(field) for field in fields}
            rows.add(word["line"], cells)
            gaps.append(last_gap)
            last_gap = gap
    if miswritten:
        warn(
            "{place.source}, line {place.number:,}{more}: the words don't spell the '# text'. "
            "The words are what is scored.",
            kind="words differ from text",
            place=Place("line", miswritten[0], name),
            count=len(miswritten),
            more=and_more(len(miswritten)),
        )
    return rows.build(Presets(CONLL, "word", ("sentence",), gaps=gaps), optional=("document", "sent_id"))


def _fields_of(text: str) -> tuple[str, ...]:
    if declared := re.match(r"\s*# global\.columns =(.*)", text):
        return tuple(declared[1].lower().split())
    is_universal = re.search(r"(?m)^# ?(sent_id|text) ?=|SpaceAfter=No", text) or _UNIVERSAL_TAG.search(text)
    return _U_FIELDS if is_universal else _X_FIELDS


def _split_sentences(text: str) -> Iterator[list[tuple[int, str]]]:
    """Yield each sentence's lines, after their numbers. Comments that stand alone go with the next sentence."""
    held: list[tuple[int, str]] = []
    for is_filled, lines in groupby(enumerate(text.split("\n"), 1), lambda line: bool(line[1].strip())):
        if is_filled:
            held += lines
            if not held[-1][1].startswith("#"):
                yield held
                held = []


def _parse_sentence(
    lines: list[tuple[int, str]], fields: tuple[str, ...], rows: RowBuilder
) -> tuple[list[Word], dict[str, str]]:
    parser = optional_module("conllu.parser", "studies", "Reading a treebank")
    errors = optional_module("conllu.exceptions", "studies", "Reading a treebank")
    parsers = {"id": parser.DEFAULT_FIELD_PARSERS["id"], "head": parser.DEFAULT_FIELD_PARSERS["head"]}
    tokens = []
    comments: dict[str, str] = {}
    for number, line in lines:
        if line.startswith("#"):
            comments |= dict(parser.parse_comment_line(line))
            continue
        try:
            token = dict(parser.parse_line(line.strip(), fields, parsers))
        except (errors.ParseException, ValueError) as error:
            raise rows.error(number, f"this is no word of a treebank ({first_line(error)})", _OTHER_COLUMNS) from None
        if len(token) < min(8, len(fields)) or token.get("id") is None or "form" not in token:
            raise rows.error(number, f"a word has {len(token)} columns, and not {len(fields)}", _OTHER_COLUMNS)
        unsaid = {field: None for field, cell in token.items() if cell == "_" and field != "form"}
        tokens.append(token | unsaid | {"line": number})
    return tokens, comments


def _written_words(tokens: list[Word], rows: RowBuilder) -> list[Word]:
    """Return the words, each with its written form as "word". An empty node, such as 8.1, is not written at all."""
    words = [token | {"word": token["form"]} for token in tokens if isinstance(token["id"], int)]
    for number, word in enumerate(words, 1):
        if word["id"] != number:
            fix = "Number each sentence's words from 1, and put an empty line after it."
            raise rows.error(word["line"], f"word {word['id']} stands where word {number} belongs", fix)
    for token in tokens:
        if isinstance(token["id"], tuple) and token["id"][1] == "-":
            first, _, last = token["id"]
            if not 1 <= first <= last <= len(words):
                raise rows.error(token["line"], f"the sentence has no words {first} to {last}", "Correct the range.")
            _apply_contraction(words[first - 1 : last], token)
    return words


def _apply_contraction(words: list[Word], token: Word) -> None:
    """Join a contraction's words. If they don't spell it, as zu and dem don't spell zum, the first stands for it."""
    if "".join(word["form"] for word in words) != token["form"]:
        for word in words:
            word["word"] = ""
        words[0]["word"] = token["form"]
    for word in words[:-1]:
        word["is_joined"] = True
    words[-1]["is_joined"] = _is_joined(token)


def _is_joined(token: Word) -> bool:
    """Say whether a token is joined to what follows it."""
    return token.get("is_joined", "SpaceAfter=No" in _miscellany(token))


def _miscellany(token: Word) -> str:
    return token.get("misc") or token.get("pdeprel") or ""


def _gaps_in(written: str, words: list[Word]) -> list[str | None] | None:
    """Return what follows each word in the written sentence, or None if the words don't spell it."""
    gaps: list[str | None] = []
    at = 0
    for word in words:
        start = at
        while written[at : at + 1].isspace() and word["word"]:
            at += 1
        if not written.startswith(word["word"], at):
            return None
        gaps.append(written[start:at])
        at += len(word["word"])
    if at < len(written) or not words:
        return None
    return [*gaps[1:], "" if _is_joined(words[-1]) else None]


def _annotated_gaps(words: list[Word], says_spaces: bool) -> list[str | None]:
    """Return what follows each word by its annotation, and undo the Penn Treebank's signs.

    A file that says nothing of spaces is joined as any table of words is.
    """
    gaps: list[str | None] = []
    for word, following in zip(words, [*words[1:], {}], strict=False):
        word["word"] = _PENN.get(word["word"], word["word"])
        own, next_own = (_PIECE_OF_WORD.search(_miscellany(each)) for each in (word, following))
        if _is_joined(word):
            gaps.append("")
        elif own and next_own:
            gaps.append("" if own[1] == next_own[1] else " ")
        else:
            gaps.append(" " if says_spaces else None)
    return gaps
