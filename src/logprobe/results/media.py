"""The table that tells which images and recordings came before each text, and what a page shows of them."""

import base64
import os
from contextlib import suppress
from typing import Any

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.io.media import NOUNS, BadMedia, Media

_MOST_BYTES = 30_000_000  # of previews, in a result or a page. Later media are only named.
_TYPES = {"image": "image/jpeg", "audio": "audio/flac"}


def media_table(media: list[tuple[Media, ...]]) -> pd.DataFrame:
    """Return a row for each medium of each text. One that is no file has a `preview`, and a file has its `path`."""
    previews: dict[Media, bytes | None] = {}
    n_bytes = 0
    rows = []
    for text, own in enumerate(media):
        for each in own:
            path = each.source if isinstance(each.source, str) else None
            if each not in previews:
                previews[each] = each.preview() if path is None and n_bytes < _MOST_BYTES else None
                n_bytes += len(previews[each] or b"")
            name = each.name and os.path.basename(each.name)
            rows.append((text, each.kind, name, path, *each.span, each.digest, previews[each]))
    table = pd.DataFrame(rows, columns=["text_id", "kind", "name", "path", "start", "end", "digest", "preview"])
    return table.astype({"name": "str", "path": "str", "start": float, "end": float})


def shown_media(table: pd.DataFrame) -> tuple[list[dict[str, Any]], list[int]]:
    """Return each distinct medium as a page takes it, and for each row of the table which it is."""
    shown = []
    n_bytes = 0
    for row in table.drop_duplicates("digest").itertuples():
        preview = _preview(row) if n_bytes < _MOST_BYTES else None
        n_bytes += len(preview or b"")
        url = preview and f"data:{_TYPES[row.kind]};base64,{base64.b64encode(preview).decode()}"
        shown.append({"kind": row.kind, "name": row.name if pd.notna(row.name) else NOUNS[row.kind], "url": url})
    return shown, pd.factorize(table.digest)[0].tolist()


def _preview(row: Any) -> bytes | None:
    """Return the stored preview, or make one if the file is still the one that was scored."""
    if isinstance(row.preview, bytes):
        return row.preview
    if pd.notna(row.path) and os.path.isfile(row.path):
        start, end = (None if pd.isna(edge) else edge for edge in (row.start, row.end))
        with suppress(BadMedia, LogprobeError):
            media = Media.open(row.kind, row.path, span=(start, end))
            return media.preview() if media.digest == row.digest else None
    return None
