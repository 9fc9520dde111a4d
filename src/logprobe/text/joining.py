"""What goes between two parts of a text."""

from logprobe.text.words import UNSPACED

_CLOSING = frozenset(",.;:!?)]" + "，。、；：！？）」』】")


def separator(left: str, right: str, joiner: str | None) -> str:
    """`joiner` if there is one. Otherwise a space, where a writer would put one."""
    if not left or not right:
        return ""
    if joiner is not None:
        return joiner
    before, after = left[-1], right[0]
    if before.isspace() or after.isspace() or after in _CLOSING:
        return ""
    return "" if not before.isascii() and UNSPACED.match(before) and UNSPACED.match(after) else " "
