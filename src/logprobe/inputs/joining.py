"""How a text is joined from its regions, and to its context."""

import re
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np
import regex

from logprobe.core.arrays import Floats, Ints, bounds_of, ranges
from logprobe.inputs.words import UNSPACED

_CLOSING = frozenset(",.;:!?)]" + "，。、；：！？）」』】")
_CLITIC = r"(?:['’](?:s|re|ve|d|ll|m|t)|n['’]t)(?![\w'’])"
_LEANS_LEFT = re.compile(rf"(?i){_CLITIC}|[}}…،؛؟।]|”(?!\w)|’(?!\w)")
_ELIDED = re.compile(r"(?i)(?<![\w'’])(?:[cdjlmnt]|\w*qu|(?:a|da|de|ne|que|su)ll|un)['’]\Z")  # l'homme, dell'anno
_OPENING = frozenset("([{¿¡„‚（「『【")
_CURRENCIES = frozenset("$£¥")
_CLINGS_LEFT = re.compile(r"(?i)(['’](s|re|ve|d|ll|m|t)?|n['’]t|[\"”»])(?!\w)|[-/%…]")
_CLINGS_RIGHT = re.compile(r"([-/(\[“‘«$]|(^|\s)[\"'])\Z")
_QUOTES = re.compile(r"``|''|[\"„“”«»‹›‚]|(?<!\w)['‘’]|['‘’](?!\w)")
_CLOSED_BY = {'"': '"', "'": "'", "``": "''", "“": "”", "‘": "’", "„": "“”", "‚": "‘’", "«": "»", "»": "«", "‹": "›"}


@dataclass(frozen=True)
class Regions:
    """The rows or marked regions that texts are joined from. Text t has the regions `bounds[t]:bounds[t + 1]`."""

    strings: list[str]
    bounds: Ints
    row: Ints
    number: Ints | Floats  # its order value, or else its place in the text, from 1
    spaced: list[bool] | None = None  # for marked regions: whitespace stood at the marker before it
    gaps: list[str | None] | None = None  # what is written before it, where the file says so


def split_at_markers(texts: list[str], row: Ints, marker: str) -> Regions:
    """Return the regions that a marker separates in each text. `row` has each text's row."""
    texts = [text.strip() for text in texts]
    # A marker at an edge of every text frames it. At the edge of some, it marks an empty region.
    if all(text.startswith(marker) for text in texts if text):
        texts = [text.removeprefix(marker) for text in texts]
    if all(text.endswith(marker) for text in texts if text):
        texts = [text.removesuffix(marker) for text in texts]
    regions = [text.split(marker) for text in texts]
    spaced = []
    gap = False
    for region in chain.from_iterable(regions):
        spaced.append(gap or region[:1].isspace())
        gap = region[-1].isspace() if region else gap
    sizes = np.fromiter(map(len, regions), np.int64, len(regions))
    strings = [region.strip() for own in regions for region in own]
    return Regions(strings, bounds_of(sizes), np.repeat(row, sizes), ranges(1, sizes), spaced)


def separator(left: str, right: str, joiner: str | None) -> str:
    """Return what goes between two strings: the `joiner` if there is one, or else a space where a writer puts one."""
    between = _plain_separator(left, right, joiner)
    return "" if between and joiner is None and _are_written_together(left, right) else between


def _plain_separator(left: str, right: str, joiner: str | None) -> str:
    """Return the separator by whitespace, closing punctuation and the scripts that have no spaces, and no more."""
    if not left or not right:
        return ""
    if joiner is not None:
        return joiner
    before = left[-1]
    after = right[0]
    if before.isspace() or after.isspace() or after in _CLOSING:
        return ""
    return "" if _is_unspaced(before) and _is_unspaced(after) else " "


def join_regions(parts: Regions, joiner: str | None) -> tuple[list[str], Ints]:
    """Return the texts, and the offset of each region in its text."""
    texts = []
    starts = []
    for first, stop in pairwise(parts.bounds.tolist()):
        pieces = []
        length = 0
        for between, part in zip(_separators(parts, first, stop, joiner), parts.strings[first:stop], strict=True):
            pieces += [between, part]
            length += len(between)
            starts.append(length)
            length += len(part)
        texts.append("".join(pieces))
    return texts, np.array(starts, np.int64)


def _separators(parts: Regions, first: int, stop: int, joiner: str | None) -> list[str]:
    """Return what goes before each region of one text."""
    strings = parts.strings[first:stop]
    is_unspaced = 2 * sum(_is_unspaced(part[0]) for part in strings if part) > sum(map(bool, strings))
    quotes = _Quotes()
    separators = []
    last = ""  # the latest part that is not empty
    for i, part in enumerate(strings, first):
        hugs_quote = quotes.has_just_opened
        hugs_quote |= quotes.closes_with(part, last)
        gap = None if parts.gaps is None else parts.gaps[i]
        if not last or not part:
            between = ""
        elif parts.spaced is not None and parts.spaced[i]:  # a space that was typed beside a marker stays
            between = _plain_separator(last, part, joiner or None)
        elif joiner is not None:
            between = joiner
        elif gap is not None:
            between = gap
        elif hugs_quote or (is_unspaced and not _are_spaced_words(last, part)):
            between = ""
        elif parts.spaced is not None and (_CLINGS_LEFT.match(part) or _CLINGS_RIGHT.search(last[-2:])):
            between = ""  # as in "John*'s" and "well-*known"
        else:
            between = separator(last, part, None)
        separators.append(between)
        last = part or last
    return separators


def _is_unspaced(character: str) -> bool:
    return not character.isascii() and UNSPACED.match(character) is not None


def _are_spaced_words(left: str, right: str) -> bool:
    """Tell whether both are Latin words or numbers, which keep their space among Chinese too."""
    return all(each.isalnum() and not _is_unspaced(each) for each in (left[-1], right[0]))


def _are_written_together(left: str, right: str) -> bool:
    """Tell whether they are written without a space, whatever else the text holds."""
    before = left[-1]
    after = right[0]
    if before in _OPENING or _LEANS_LEFT.match(right):
        return True
    if before in "'’":
        return after.isalpha() and _ELIDED.search(left[-12:]) is not None
    if after.isdigit() and (before in _CURRENCIES or _is_unspaced(before)):
        return True
    if before.isdigit() and (after == "%" or _is_unspaced(after)):
        return True
    return before in "“‘" and left[-2:-1].isspace()


@dataclass
class _Quotes:
    """The quotations that are open, as a text's parts go by. The same mark may open one or close it."""

    open: list[str] = field(default_factory=list)
    has_just_opened: bool = False  # with the last character of the latest part

    def closes_with(self, part: str, last: str) -> bool:
        """Take in the next part, and tell whether it begins with a closing mark."""
        if not part:
            return False
        self.has_just_opened = False
        begins_closing = False
        for found in _QUOTES.finditer(part):
            mark = found[0]
            before = part[: found.start()][-1:]
            after = part[found.end() :][:1]
            if mark in "'’" and not before and re.match(f"(?i){_CLITIC}", part):
                continue
            is_possessive = mark == "'" and not before and not after and last.endswith(("s", "S")) and not self.open
            if self.open and mark in _CLOSED_BY[self.open[-1]] and not after.isalnum():
                self.open.pop()
            elif mark in _CLOSED_BY and not is_possessive and not after.isspace() and not before.strip("([“‘\"' "):
                self.open.append(mark)
                self.has_just_opened = not after
                continue
            begins_closing |= not before and not after.isalnum()
        return begins_closing


# Blanks such as ____ in a context, which show where the text goes

_MARK = r"_(?: ?_)*|＿+|\[(?:blank|BLANK)\]"
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]"  # of a script with spaces
BLANK = regex.compile(rf"(?V1)(?<!{_LETTER})(?:{_MARK}|\[MASK\]|@placeholder)(?!{_LETTER})")

_LONGEST_LINE = 400  # characters. Only so much of a context's end is searched.
_AT_END = regex.compile(rf"(?<![_＿\s])(?P<space> *)(?P<blank>{_MARK}) ?[.!?…。！？]*[\"”’']?\s*\Z")
_HINT = regex.compile(r"[_＿\[@]")
_PLAIN_WORDS = regex.compile(r"(?:[^\s=()\[\]{}]+ )+\p{L}+")


def before_blank(context: str) -> str | None:
    """Return the context up to a blank at its end, with any space before that. Return None if it ends otherwise.

    Code has underscores too, so one or two are a blank only after plain words.
    """
    start = max(0, len(context) - _LONGEST_LINE)
    if not (_HINT.search(context, start) and (found := _AT_END.search(context, start))):
        return None
    line = context[: found.start()].rpartition("\n")[2]
    follows_words = found["space"] and _PLAIN_WORDS.fullmatch(line[-_LONGEST_LINE:])
    is_one_word = line.count(" ") == 1 and not line[:1].isupper()  # as in "for _"
    is_blank = found["blank"] not in ("_", "__") or (follows_words and not is_one_word)
    return context[: found.start("blank")] if line and is_blank else None


def with_inner_blanks(contexts: list[str]) -> list[int]:
    """Return the contexts that have words after one blank, if most do. After a blank, "Answer:" asks to fill it."""
    found = []
    for number, context in enumerate(contexts):
        line = context[-_LONGEST_LINE:].rstrip().rpartition("\n")[2]
        if _HINT.search(line) and not line.endswith(":") and not (line.endswith("?") and " _ " in line):
            before, *after = BLANK.split(line)
            is_code = regex.search(r"[=\[\]{}]|\w\(", " ".join([before, *after]))
            if len(after) == 1 and any(map(str.isalpha, after[0])) and not is_code:
                found.append(number)
    return found if 2 * len(found) > len(contexts) else []
