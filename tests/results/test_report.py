import pandas as pd

from logprobe.core.wording import perplexity_interval
from logprobe.results.display import report


def test_overlapping_spans_show_each_character_once():
    part = report.coloured("a 🦊 b", [(0, 1, 1.0), (1, 3, 2.0), (2, 3, float("nan"))])
    assert part["pieces"] == [["a", 1.0], [" 🦊", 2.0], ["", None], " b"]


def test_a_table_holds_the_rows_whose_texts_fit(monkeypatch):
    monkeypatch.setattr(report, "_MOST_PIECES", 10)
    monkeypatch.setattr(report, "_NOTEBOOK_PIECES", 2)
    text = report.coloured("abc", [(i, i + 1, 1.0) for i in range(3)])
    table = report.table(pd.DataFrame({"n": range(9)}), details=lambda i: [text])
    for part, n_rows in ((table, 4), (report.brief(table), 1)):
        assert (part["cells"], len(part["details"]), part["total"]) == ([list(range(n_rows))], n_rows, 9)


def test_an_interval_that_tells_nothing_reads_as_too_little_text():
    assert perplexity_interval(1.0, 48_755_243) == "too little text for an interval"
    assert perplexity_interval(20.0, 180.0) == "95% interval 20.00 to 180.0"
