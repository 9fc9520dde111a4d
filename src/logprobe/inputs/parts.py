"""The rows or marked regions that texts are joined from."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from logprobe.core.arrays import Floats, Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError


@dataclass(frozen=True)
class Parts:
    """Text t has the parts `bounds[t]:bounds[t + 1]`."""

    strings: list[str]
    bounds: Ints
    row: Ints
    number: Ints | Floats  # its order value, or else its place in the text, from 1
    spaced: list[bool] | None = None  # for marked regions: whitespace stood at the marker before it
    gaps: list[str | None] | None = None  # what is written before it, where the file says so


def marked_regions(texts: list[str], row: Ints, marker: str, source: str) -> Parts:
    if texts and not any(marker in text for text in texts):
        raise LogprobeError(f"No text of {source} has the region marker {marker!r}. Check region_marker and column=.")
    texts = [text.strip() for text in texts]
    # A marker at an edge of every text frames it. At the edge of some, it marks an empty region.
    if all(text.startswith(marker) for text in texts if text):
        texts = [text.removeprefix(marker) for text in texts]
    if all(text.endswith(marker) for text in texts if text):
        texts = [text.removesuffix(marker) for text in texts]
    regions = [text.split(marker) for text in texts]
    spaced = []
    gap = False
    for region in chain.from_iterable(regions):
        spaced.append(gap or region[:1].isspace())
        gap = region[-1].isspace() if region else gap
    sizes = np.fromiter(map(len, regions), np.int64, len(regions))
    strings = [region.strip() for own in regions for region in own]
    return Parts(strings, bounds_of(sizes), np.repeat(row, sizes), ranges(1, sizes), spaced)
