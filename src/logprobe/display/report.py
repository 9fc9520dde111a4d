"""Reports: one HTML file of sentences, tables, plots and coloured text, with no script and nothing to fetch.

Every function here escapes what it is given, and only their results can be put in a report.
"""

import base64
import html
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from logprobe.display.figures import number
from logprobe.display.palette import INK, colour
from logprobe.display.terminal import harmless

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.55 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem }
img { max-width: 100%; border-radius: 6px }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; border-bottom: 1px solid #8884; white-space: pre-wrap }
.number { text-align: right }
.text { white-space: pre-wrap; overflow-wrap: anywhere; border-left: 3px solid #8886; padding-left: .8rem }
"""


@dataclass(frozen=True)
class Part:
    markup: str


def report(title: str, parts: Iterable[Part]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; """
        'img-src data:">\n<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>{_text(title)}</title>\n<link rel="icon" href="data:,">\n<style>{_STYLE}</style>\n</head>\n'
        f"<body>\n<h1>{_text(title)}</h1>\n" + "\n".join(part.markup for part in parts) + "\n</body>\n</html>\n"
    )


def heading(text: str, level: int = 2) -> Part:
    return Part(f"<h{level:d}>{_text(text)}</h{level:d}>")


def paragraph(text: str) -> Part:
    return Part(f"<p>{_text(text)}</p>")


def table(frame: pd.DataFrame) -> Part:
    are_numeric = map(pd.api.types.is_numeric_dtype, frame.dtypes)
    kinds = [' class="number"' if is_numeric else "" for is_numeric in are_numeric]

    def line(tag: str, cells: Iterable[Any]) -> str:
        pieces = [f"<{tag}{kind}>{_cell(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True)]
        return f"<tr>{''.join(pieces)}</tr>"

    rows = [line("th", frame.columns), *(line("td", row) for row in frame.itertuples(index=False))]
    return Part(f'<div class="table"><table>{"".join(rows)}</table></div>')


def picture(figure: "Figure", description: str) -> Part:
    from logprobe.display import drawing  # matplotlib takes a second to import

    buffer = io.BytesIO()
    drawing.write(figure, buffer, "svg")
    data = base64.b64encode(buffer.getvalue()).decode()
    return Part(f'<p><img alt="{_text(description)}" src="data:image/svg+xml;base64,{data}"></p>')


def coloured(text: str, spans: Iterable[tuple[int, int, float]]) -> Part:
    """A text whose ascending (start, end, surprisal in bits) spans, such as its words, are coloured."""
    pieces = []
    at = 0
    for start, end, bits in spans:
        start = max(start, at)
        style = f"background:rgb{colour(bits)};color:rgb{INK}"
        span = f'<span style="{style}" title="{number(bits)} bits">{_text(text[start:end])}</span>'
        pieces += [_text(text[at:start]), span]
        at = max(end, at)
    return Part(f'<p class="text" dir="auto">{"".join(pieces)}{_text(text[at:])}</p>')


def _cell(value: Any) -> str:
    if value is None or value is pd.NA:
        return number(None)
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if type(value) is int else _text(str(value))


def _text(text: str) -> str:
    return html.escape(harmless(text.replace("\r\n", "\n")))
