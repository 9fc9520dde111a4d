"""Reports: one HTML file of sentences, tables, plots and coloured text, with no script and nothing to fetch.

Every function here escapes what it is given, and only their results can be put in a report. Titles, sentences
and facts lose the folders of any absolute path. Tables, tokens and coloured text stay exact.
"""

import base64
import html
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from numbers import Number
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from logprobe.core.wording import number, printable
from logprobe.results.display.drawing import render, stack_panels
from logprobe.results.display.palette import INK, colour
from logprobe.results.display.paths import without_paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NARROW_COLUMNS = 3  # as many as fit on a phone
_SHORT_CELL = 14  # characters, which are never broken over lines


@dataclass(frozen=True)
class Part:
    """A piece of a report, whose text has been escaped."""

    markup: str


def report(title: str, parts: Iterable[Part]) -> str:
    """Return the whole document."""
    style = files("logprobe.results.display").joinpath("static", "report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; """
        'img-src data:">\n<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>{_prose(title)}</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>\n</head>\n'
        f"<body>\n<h1>{_prose(title)}</h1>\n" + "\n".join(part.markup for part in parts) + "\n</body>\n</html>\n"
    )


def heading(text: str, level: int = 2) -> Part:
    return Part(f"<h{level:d}>{_prose(text)}</h{level:d}>")


def paragraph(text: str) -> Part:
    return Part(f"<p>{_prose(text)}</p>")


def verdict(headline: str, sentence: str = "", tone: Literal["good", "bad", "plain"] = "plain") -> Part:
    """Return the finding, set off from the rest."""
    return Part(f'<p class="verdict {_text(tone)}"><strong>{_prose(headline)}</strong> {_prose(sentence)}</p>')


def facts(lines: Iterable[tuple[str, str]]) -> Part:
    """Return a list of labels and their values."""
    entries = [f"<dt>{_text(label)}</dt><dd>{_prose(value)}</dd>" for label, value in lines]
    return Part(f"<dl>{''.join(entries)}</dl>")


def tokens(label: str, each: Iterable[str]) -> Part:
    """Return tokens by themselves, with their whitespace made visible as in the viewer."""
    signs = str.maketrans(" \n\t", "·↵⇥")
    pieces = [f'<bdi class="token">{_text(token.translate(signs))}</bdi>' for token in each]
    return Part(f"<p>{_text(label)} {' '.join(pieces)}</p>")


def table(frame: pd.DataFrame) -> Part:
    """Return a table, which a phone shows as a block for each row if it is wide."""
    labels = [_text(str(name)) for name in frame.columns]
    are_numbers = [all(isinstance(cell, Number) for cell in column.dropna()) for _, column in frame.items()]

    def cell(value: Any, label: str, is_number: bool) -> str:
        kind = "short" if len(str(value)) <= _SHORT_CELL else "long"
        return f'<td class="{"number" if is_number else kind}" data-label="{label}">{_cell(value)}</td>'

    head = [
        f'<th class="{"number" * is_number}">{label}</th>' for label, is_number in zip(labels, are_numbers, strict=True)
    ]
    rows = [f"<tr>{''.join(map(cell, row, labels, are_numbers))}</tr>" for row in frame.itertuples(index=False)]
    kind = "wide" if len(labels) > _NARROW_COLUMNS else "narrow"
    return Part(f'<table class="{kind}"><thead><tr>{"".join(head)}</tr></thead><tbody>{"".join(rows)}</tbody></table>')


def picture(figure: "Figure", description: str) -> Part:
    """Return the figure as it is, and stacked for a screen on which its labels would shrink. It is left stacked."""

    def address() -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(render(figure, 'svg')).decode()}"

    least_pixels = round(figure.get_figwidth() * 85)  # of 96 an inch
    wide = f'<img alt="{_prose(description)}" src="{address()}">'
    stack_panels(figure)
    narrow = f'<source media="(max-width: {least_pixels}px)" srcset="{address()}">'
    return Part(f"<p><picture>{narrow}{wide}</picture></p>")


def coloured(text: str, spans: Iterable[tuple[int, int, float]]) -> Part:
    """Return a text with its spans coloured. They ascend, and each is (start, end, surprisal in bits)."""
    pieces = []
    at = 0
    for start, end, bits in spans:
        start = max(start, at)
        style = f"background:rgb{colour(bits)};color:rgb{INK}"
        piece = text[start:end]
        kind = ' class="break"' if piece.isspace() and "\n" in piece else ""
        span = f'<span{kind} style="{style}" title="{number(bits)} bits">{_text(piece)}</span>'
        pieces += [_text(text[at:start]), span]
        at = max(end, at)
    return Part(f'<p class="text" dir="auto">{"".join(pieces)}{_text(text[at:])}</p>')


def _cell(value: Any) -> str:
    if value is None or value is pd.NA:
        return number(None)
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if type(value) is int else _text(str(value))


def _prose(text: str) -> str:
    return _text(without_paths(text))


def _text(text: str) -> str:
    return html.escape(printable(text.replace("\r\n", "\n")))
