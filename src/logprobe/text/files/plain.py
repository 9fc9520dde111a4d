"""Plain text files, whole or split into lines or paragraphs."""

import re
from typing import Literal

Split = Literal["line", "paragraph"]

_LINE_END = r"(?:\r\n|\n|\r(?!\n))"  # str.splitlines would also break at form feeds and U+2028


def split_text(text: str, split: Split | None) -> list[str]:
    """A blank line stays as an empty text, so that texts are numbered as the lines are."""
    if split is None:
        return [text]
    if split == "line":
        lines = re.split(_LINE_END, text)
        return lines if lines[-1] else lines[:-1]
    parts = re.split(rf"{_LINE_END}(?:[^\S\r\n]*{_LINE_END})+", f"\n{text}\n\n")
    return [part.strip("\r\n") for part in parts if part.strip()]
