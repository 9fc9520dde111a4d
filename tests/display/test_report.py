import html
import re

import pandas as pd
from matplotlib.figure import Figure

from logprobe.display import report

MARKUP = '</p><img src=x onerror="alert(1)">'


def test_users_text_stays_text_in_every_part():
    parts = [
        report.heading(MARKUP),
        report.paragraph(MARKUP),
        report.table(pd.DataFrame({MARKUP: [MARKUP]})),
        report.picture(Figure(), MARKUP),
        report.coloured(MARKUP, []),
    ]
    page = report.report(MARKUP, parts)
    assert "<img src=x" not in page
    assert page.count(html.escape(MARKUP)) == 8


def test_overlapping_spans_show_each_character_once():
    markup = report.coloured("a 🦊 b", [(0, 1, 1.0), (1, 3, 2.0), (2, 3, float("nan"))]).markup
    assert re.sub("<.*?>", "", markup) == "a 🦊 b"
