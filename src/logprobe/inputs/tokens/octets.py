"""How a token reads that holds only part of a character."""

import re

# Byte-level vocabularies spell a byte as itself if it is printable, and else as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in range(0x100)} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def with_bytes_shown(token: str) -> str:
    """From the vocabulary's own spelling. A stray byte is written as SentencePiece writes it: <0xE3>."""
    if not all(character in _BYTE_OF for character in token):
        return token
    octets = bytes(_BYTE_OF[character] for character in token)
    text = octets.decode(errors="surrogateescape")
    return _STRAY_BYTE.sub(lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", text)


def count_bytes(label: str) -> int:
    """Return how many bytes of text a token holds, from a label in which each stray one is shown."""
    return len(re.sub("<0x[0-9A-F]{2}>", "?", label).encode())
