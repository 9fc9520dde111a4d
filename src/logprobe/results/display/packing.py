"""Columns of numbers in the few bytes that a saved page holds them in. static/packing.js is the other half."""

import base64
import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A value is kept as a whole number: itself times its column's scale, by default 1.
SCALES = {"logprob": -1e5, "logprob_corrected": -1e5, "rival": -1e5, "entropy_bits": 1e3, "top_logprob": -1e3}
RISING = ["start", "end", "word"]  # columns that are kept as the steps between their values
_NULL, _INFINITE = -(2**31), 2**31 - 1


def packed_numbers(name: str, values: ArrayLike) -> str:
    """All the lowest bytes come first, then the next, because like bytes compress well together."""
    whole = np.round(np.asarray(values, float) * SCALES.get(name, 1))
    if name in RISING:
        whole = np.diff(whole, prepend=0)
    whole = np.nan_to_num(whole.clip(_NULL + 1, _INFINITE), nan=_NULL).astype("<i4")
    return _packed(whole.view(np.uint8).reshape(-1, 4).T.tobytes())


def packed_json(value: Any) -> str:
    return _packed(json.dumps(value, allow_nan=False, separators=(",", ":")).encode())


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
