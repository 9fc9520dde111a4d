"""The one page that serves the live viewer, exported files and notebooks. It needs nothing outside itself."""

import base64
import hashlib
import html
import json
from functools import cache
from importlib.resources import files
from typing import Any

from logprobe.core.wording import WIDEST_INTERVAL
from logprobe.results.display.packing import RISING, SCALES

_SCRIPTS = (
    "format packing result text tooltip curve table summary review sources histogram dataset download viewer editor "
    "live main"
)
_RULES = {"scales": SCALES, "rising": RISING, "widest_interval": WIDEST_INTERVAL}


def page(boot: dict[str, Any]) -> str:
    """`boot` is all that the page's script is given. With "<" escaped, no text in it can close its element."""
    before, after = _template()
    data = json.dumps(boot | {"rules": _RULES}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return before + data.replace("<", "\\u003c") + after


def framed(document: str) -> str:
    """A page inside a notebook, walled off from the notebook's own scripts and styles."""
    return (
        '<iframe sandbox="allow-scripts allow-downloads" title="Scores" style="width:100%;height:640px;border:0" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )


@cache
def _template() -> tuple[str, str]:
    def read(name: str) -> str:
        return files("logprobe.results.display").joinpath("static", name).read_text(encoding="utf-8")

    def digest(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style = read("page.css")
    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS.split())
    # Even if text did become markup, it could neither run nor load anything.
    policy = (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; img-src data:; connect-src 'self'"
    )
    before = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>logprobe</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>\n</head>\n<body>\n'
        f'{read("page.html")}<script id="boot" type="application/json">'
    )
    return before, f'</script>\n<script type="module">{script}</script>\n</body>\n</html>\n'
