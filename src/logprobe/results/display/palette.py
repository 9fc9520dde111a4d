"""The colours of scores, for the terminal and the page alike."""

import math
from dataclasses import asdict, dataclass
from typing import Any

REDDEST_BITS = 16
INK = (20, 20, 20)  # readable on every colour here, whatever the theme
GRAY = (200, 200, 200)
_PALETTES = {
    "classic": [(134, 214, 140), (250, 232, 120), (246, 116, 102)],
    # Blue against orange survives every common kind of colour blindness, and neither comes near the gray.
    "colorblind": [(116, 184, 240), (252, 244, 190), (238, 138, 34)],
}


@dataclass(frozen=True)
class Look:
    """The colours that a page starts with."""

    palette: str = "classic"
    gray: tuple[int, int, int] = GRAY
    baseline_perplexity: float | None = None  # for unanalysed tokens, in the page's CSV download only

    def for_page(self) -> dict[str, Any]:
        return asdict(self) | {"palettes": _PALETTES}


def colour(bits: float) -> tuple[int, int, int]:
    """Return the colour of a surprisal in the classic palette, or gray for NaN."""
    if math.isnan(bits):
        return GRAY
    low, middle, high = _PALETTES["classic"]
    along = 2 * min(max(bits / REDDEST_BITS, 0), 1) - 1  # from -1 to 1, with the middle colour at 0
    stops = zip(middle, low if along < 0 else high, strict=True)
    red, green, blue = (round(centre + abs(along) * (end - centre)) for centre, end in stops)
    return red, green, blue
