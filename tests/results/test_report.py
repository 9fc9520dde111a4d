import html
import re

import pandas as pd
from matplotlib.figure import Figure

from logprobe.core.wording import perplexity_interval
from logprobe.results.display import report

MARKUP = '</p><img src=x onerror="alert(1)">'


def test_users_text_stays_text_in_every_part():
    parts = [
        report.heading(MARKUP),
        report.paragraph(MARKUP),
        report.table(pd.DataFrame({MARKUP: [MARKUP]})),
        report.picture(Figure(), MARKUP),
        report.coloured(MARKUP, []),
        report.verdict(MARKUP, MARKUP),
        report.facts([(MARKUP, MARKUP)]),
        report.tokens(MARKUP, [MARKUP]),
    ]
    page = report.report(MARKUP, parts)
    assert "<img src=x" not in page
    assert page.count(html.escape(MARKUP)) == 14


def test_overlapping_spans_show_each_character_once():
    markup = report.coloured("a 🦊 b", [(0, 1, 1.0), (1, 3, 2.0), (2, 3, float("nan"))]).markup
    assert re.sub("<.*?>", "", markup) == "a 🦊 b"


def test_tokens_show_their_whitespace_as_in_the_viewer():
    assert re.sub("<.*?>", "", report.tokens("Most:", [" the", "\n", "\t"]).markup) == "Most: ·the ↵ ⇥"


def test_an_interval_that_tells_nothing_reads_as_too_little_text():
    assert perplexity_interval(1.0, 48_755_243) == "too little text for an interval"
    assert perplexity_interval(20.0, 180.0) == "95% interval 20.00 to 180.0"
