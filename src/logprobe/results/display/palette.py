"""The colours of scores, for the terminal and the page alike."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

REDDEST_BITS = 16
INK = (20, 20, 20)  # readable on every colour here, whatever the theme
GRAY = (200, 200, 200)
PALETTES = {
    "classic": [(134, 214, 140), (250, 232, 120), (246, 116, 102)],
    # Blue against orange survives every common kind of colour blindness, and neither comes near the gray.
    "colorblind": [(116, 184, 240), (252, 244, 190), (238, 138, 34)],
}


@dataclass(frozen=True)
class Look:
    palette: str = "classic"
    gray: tuple[int, int, int] = GRAY
    baseline_perplexity: float | None = None  # for unanalysed tokens, in the page's CSV download only

    def for_page(self) -> dict[str, Any]:
        return asdict(self) | {"palettes": PALETTES}


def colour(bits: float) -> tuple[int, int, int]:
    if np.isnan(bits):
        return GRAY
    levels = [0, REDDEST_BITS / 2, REDDEST_BITS]
    red, green, blue = (round(np.interp(bits, levels, stops)) for stops in np.transpose(PALETTES["classic"]))
    return red, green, blue
