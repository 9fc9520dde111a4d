"""The one page that serves the live viewer, exported files and notebooks, and the packing of the numbers in it.

The page needs nothing outside itself. static/packing.js unpacks the numbers.
"""

import base64
import hashlib
import html
import json
import zlib
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from logprobe.core.wording import WIDEST_INTERVAL

_SCRIPTS = (
    "format state packing result text tooltip curve table listing chart parts changes aligned threshold "
    "summary sources histogram dataset download viewer editor live main"
)
# A value is kept as a whole number: itself times its column's scale, by default 1.
_SCALES = {"logprob": -1e5, "logprob_corrected": -1e5, "rival": -1e5, "entropy_bits": 1e3, "top_logprob": -1e3}
_RISING = ["start", "end", "word"]  # columns that are kept as the steps between their values
_NULL, _INFINITE = -(2**31), 2**31 - 1
_RULES = {"scales": _SCALES, "rising": _RISING, "widest_interval": WIDEST_INTERVAL}


def page(boot: dict[str, Any]) -> str:
    """Return the page, whose script is given `boot`. With "<" escaped, no text in that can close its element."""
    head, body, after = _template()
    data = json.dumps(boot | {"rules": _RULES}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    title = html.escape(" · ".join(filter(None, [boot.get("title"), boot.get("model"), "logprobe"])))
    return head + title + body + data.replace("<", "\\u003c") + after


def as_iframe(document: str) -> str:
    """Return a page for a notebook, walled off from the notebook's own scripts and styles."""
    return (
        '<iframe sandbox="allow-scripts allow-downloads" title="Result" style="width:100%;height:640px;border:0" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )


@cache
def _template() -> tuple[str, str, str]:
    """Return the page's HTML before its title, between that and its data, and after those."""

    def read(name: str) -> str:
        return files("logprobe.results.display").joinpath("static", name).read_text(encoding="utf-8")

    def digest(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style = read("page.css")
    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS.split())
    # Even if text did become markup, it could neither run nor load anything.
    policy = (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; img-src data:; "
        "media-src data:; connect-src 'self'"
    )
    head = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>'
    )
    body = (
        f'</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>\n</head>\n<body>\n'
        f'{read("page.html")}<script id="boot" type="application/json">'
    )
    return head, body, f'</script>\n<script type="module">{script}</script>\n</body>\n</html>\n'


def pack_numbers(name: str, values: ArrayLike) -> str:
    """Pack a column of numbers. All the lowest bytes come first, then the next, as like bytes compress well."""
    whole = np.round(np.asarray(values, float) * _SCALES.get(name, 1))
    if name in _RISING:
        whole = np.diff(whole, prepend=0)
    whole = np.nan_to_num(whole.clip(_NULL + 1, _INFINITE), nan=_NULL).astype("<i4")
    return _pack(whole.view(np.uint8).reshape(-1, 4).T.tobytes())


def pack_json(value: Any) -> str:
    return _pack(json.dumps(value, allow_nan=False, separators=(",", ":")).encode())


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
