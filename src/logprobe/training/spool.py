"""The texts on disk, so that a stream can be read several times, and their split into training and held-out text."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_HEADER = 8  # bytes before each text, which give its length


@dataclass(frozen=True)
class Spool:
    path: Path
    n_characters: int
    digest: str

    def split(self, share: float) -> Iterator[tuple[bool, str]]:
        """Each text, after whether it is held out. The last `share` of the characters are.

        A text that straddles the border is cut there, unless it is short and can be held out whole.
        """
        border = int((1 - share) * self.n_characters)
        at = 0
        for text in self._texts():
            if at + len(text) <= border:
                yield False, text
            elif at >= border or len(text) <= (self.n_characters - border) / 4:
                yield True, text
            else:
                yield False, text[: border - at]
                yield True, text[border - at :]
            at += len(text)

    def _texts(self) -> Iterator[str]:
        with self.path.open("rb") as file:
            while header := file.read(_HEADER):
                yield file.read(int.from_bytes(header)).decode()


def spool(texts: Iterable[str], path: Path) -> Spool:
    """Blank texts are dropped: scoring gives them no tokens either."""
    digest = hashlib.sha256()
    n_characters = 0
    with path.open("wb") as file:
        for text in texts:
            if not text or text.isspace():
                continue
            data = text.encode()
            for part in (len(data).to_bytes(_HEADER), data):
                file.write(part)
                digest.update(part)
            n_characters += len(text)
    return Spool(path, n_characters, digest.hexdigest())
