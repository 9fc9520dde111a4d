"""Bytes to text."""

import codecs
import re
from collections.abc import Iterable, Iterator

from logprobe.io.record import Fault

# Among all the encodings that chardet knows, a short file is often taken for a rare one.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp866", "euc-jp", "cp932", "gb18030", "cp949", "big5hkscs"),
)
_TIE = 0.85  # cp1252 is far more common than its rivals, so it wins with this share of the best confidence
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8-r", "cp866")
_ASCII = bytes(range(0x80))


def encoding_of(sample: bytes) -> str:
    """Return chardet's answer. A file that it can't place is read as UTF-8, and its bad lines are faults."""
    import chardet  # which files of plain ASCII don't wait for

    # A word of another alphabet is a run of high bytes. Lone ones are accents, as in "il va à Paris".
    has_words = re.search(rb"[\x80-\xff]{3}|(?<![A-Za-z])[\x80-\xff]{2}(?![A-Za-z])", sample)
    possible = [name for name in _ENCODINGS if has_words or name not in _OTHER_ALPHABETS]
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=possible)
    least = _TIE * guesses[0]["confidence"]
    close = [codecs.lookup(each["encoding"] or "utf-8").name for each in guesses if each["confidence"] >= least]
    best = "cp1252" if "cp1252" in close and not close[0].startswith("utf") else close[0]
    return "utf-8" if best in ("ascii", "utf-8-sig") or is_mojibake(sample, best) else best


def is_mojibake(octets: bytes, encoding: str) -> bool:
    """Whether bytes that are read in a legacy encoding are UTF-8 for the most part, as those of "cafÃ©" are."""
    if encoding.startswith("utf"):
        return False
    n_valid = len(octets.decode(errors="ignore").encode().translate(None, _ASCII))
    return n_valid > 0.6 * len(octets.translate(None, _ASCII))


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
