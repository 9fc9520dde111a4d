"""Blanks such as ____ in a context, which show where the text goes."""

import regex

_MARK = r"_(?: ?_)*|＿+|\[(?:blank|BLANK)\]"
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]"  # of a script with spaces
BLANK = regex.compile(rf"(?V1)(?<!{_LETTER})(?:{_MARK}|\[MASK\]|@placeholder)(?!{_LETTER})")

_LONGEST_LINE = 400  # characters. Only so much of a context's end is searched.
_AT_END = regex.compile(rf"(?<![_＿\s])(?P<space> *)(?P<blank>{_MARK}) ?[.!?…。！？]*[\"”’']?\s*\Z")
_HINT = regex.compile(r"[_＿\[@]")
_PLAIN_WORDS = regex.compile(r"(?:[^\s=()\[\]{}]+ )+\p{L}+")


def before_blank(context: str) -> str | None:
    """Return the context up to a blank at its end, with any space before that. None if it ends otherwise.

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
