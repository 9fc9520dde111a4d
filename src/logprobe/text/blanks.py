"""Blanks such as ____ in a context, which show where the text goes."""

import regex

BLANK = regex.compile(r"(?<![\w])_+(?![\w])")

_LONGEST_LINE = 400  # characters. Only so much of a context's end is searched.
_AT_END = regex.compile(r"(?<![_\s])(?P<space> *)(?P<blank>_+) ?[.!?…。！？]*[\"”’']?\s*\Z")
_PLAIN_WORDS = regex.compile(r"(?:[^\s=()\[\]{}]+ ){2,}\p{L}+")


def before_blank(context: str) -> str | None:
    """Return the context up to a blank at its end, with any space before that. None if it ends otherwise.

    Code has underscores too, so one or two are a blank only after plain words.
    """
    start = max(0, len(context) - _LONGEST_LINE)
    if "_" not in context[start:] or not (found := _AT_END.search(context, start)):
        return None
    line = context[: found.start()].rpartition("\n")[2]
    is_blank = len(found["blank"]) > 2 or (found["space"] and _PLAIN_WORDS.fullmatch(line[-_LONGEST_LINE:]))
    return context[: found.start("blank")] if line and is_blank else None


def with_inner_blanks(contexts: list[str]) -> list[int]:
    """Return the contexts that have words after one blank, if most do. After a blank, "Answer:" asks to fill it."""
    found = []
    for number, context in enumerate(contexts):
        if "_" in context and not context.rstrip().endswith(":"):
            line = context.rstrip().rpartition("\n")[2][-_LONGEST_LINE:]
            _, *after = BLANK.split(line)
            if len(after) == 1 and any(map(str.isalpha, after[0])) and not regex.search(r"[=\[\]{}]|\w\(", line):
                found.append(number)
    return found if 2 * len(found) > len(contexts) else []
