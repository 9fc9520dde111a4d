"""Bytes to text, without guessing: a wrong guess would score other characters than the user wrote."""

import codecs

import regex

from logprobe.errors import LogprobeError, warn

_BOMS = {  # UTF-32 first, because its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Other encodings, read as cp1252, give runs of accented letters, symbols inside words, or the marks of broken UTF-8.
_NOT_WESTERN = regex.compile(
    r"[\p{L}--\p{ASCII}]{4}|[^\p{ASCII}\s]{6}|\p{L}[¢-¬®-³¶¸¹¼-¾×÷†‡ˆ‰˜]\p{L}|[ÂÃ][\x80-\xbf]|â€|[\x00-\x08]", regex.V1
)


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Use the given encoding, else a byte-order mark, else UTF-8, else cp1252 if it reads as Western text."""
    known = encoding or next((codec for mark, codec in _BOMS.items() if data.startswith(mark)), None)
    if known is None and _looks_binary(data[:65536]):
        raise LogprobeError(
            f"{name} has NUL bytes, so it is not text, or it is UTF-16 without a byte-order mark. "
            "If it is text, name its encoding, such as --encoding utf-16-le or --encoding utf-8."
        )
    try:
        return data.decode(known or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise LogprobeError(f"Unknown encoding {known!r}. Use a name such as utf-8, cp1252 or shift_jis.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if known is None and (western := _western(data)) is not None:
        warn(f"{name} is not UTF-8, and was read as cp1252 (Western European). If that is wrong, give --encoding.")
        return western
    raise LogprobeError(
        f"{name} is not valid {known or 'UTF-8'} at line {line:,}. Save it as UTF-8, or name its encoding, "
        "such as --encoding cp1251, gb18030 or shift_jis."
    )


def count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, bytes(range(9))))


def _looks_binary(head: bytes) -> bool:
    """Scraped text has a stray NUL now and then. Binary data and UTF-16 have many, or aren't UTF-8 either."""
    if b"\0" not in head:
        return False
    return count_controls(head) > max(1, len(head) / 10) or "\ufffd" in head.decode(errors="replace")[:-1]


def _western(data: bytes) -> str | None:
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _NOT_WESTERN.search(text) else text
