"""Bytes to text."""

import codecs
from collections.abc import Iterable, Iterator

from charset_normalizer import from_bytes

from logprobe.files.record import Fault

_CANDIDATES = ["utf_16", "utf_32", "cp1252"]  # among more, short Western files are misread


def encoding_of(sample: bytes) -> str:
    """The encoding of a file that is not UTF-8. If none fits it is read as that, and its bad lines are faults."""
    best = from_bytes(sample, cp_isolation=_CANDIDATES, threshold=1.0).best()
    return codecs.lookup(best.encoding).name if best else "utf-8"


def is_utf8(lines: Iterable[bytes]) -> bool:
    """By most of the lines that could tell, so that one broken character doesn't garble all the others.

    charset-normalizer is not asked, because it takes some valid UTF-8, such as "°C" and IPA, for cp1252.
    """
    telling = [line for line in lines if not line.isascii()]
    # The wider UTFs have many NULs.
    valid = [4 * line.count(0) < len(line) and line.decode(errors="ignore").encode() == line for line in telling]
    return 2 * sum(valid) >= len(valid)


def with_byte_order(encoding: str, head: bytes) -> str:
    """utf-16 as utf-16-le or utf-16-be. Those keep a byte-order mark as a character, so a copy gets it too."""
    if encoding not in ("utf-16", "utf-32"):
        return encoding
    is_big_endian = head.startswith("\ufeff".encode(f"{encoding}-be"))
    return f"{encoding}-be" if is_big_endian else f"{encoding}-le"


def line_encoding(encoding: str) -> str:
    """What a file's lines are held in. Where a line feed is not the byte of ASCII, they are turned into UTF-8."""
    return encoding if '\r\n",'.encode(encoding) == b'\r\n",' else "utf-8"


def as_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Half of a surrogate pair gets through, and spoils only its own line."""
    return (text.encode(errors="surrogatepass") for text in codecs.iterdecode(chunks, encoding, "surrogatepass"))


def undecodable(error: UnicodeDecodeError, encoding: str) -> Fault:
    byte = error.start - error.object.rfind(b"\n", 0, error.start)
    return Fault(
        f"not valid {encoding.upper()} at byte {byte:,} of the line",
        "Save the file as UTF-8, or name its encoding, such as encoding=cp1251, gb18030 or shift_jis.",
    )
