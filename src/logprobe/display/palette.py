"""The colour of a surprisal: green, through yellow, to red."""

import numpy as np

REDDEST_BITS = 16
INK = (20, 20, 20)  # readable on every colour here, whatever the theme
GRAY = (200, 200, 200)
_STOPS = np.array([(134, 214, 140), (250, 232, 120), (246, 116, 102)])


def colour(bits: float) -> tuple[int, int, int]:
    if np.isnan(bits):
        return GRAY
    red, green, blue = (round(np.interp(bits, [0, REDDEST_BITS / 2, REDDEST_BITS], stops)) for stops in _STOPS.T)
    return red, green, blue
