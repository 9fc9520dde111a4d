"""Marks and positions that change a result, and the clean input that resembles them."""

import pandas as pd
import pytest

import logprobe as lp


def read(text, before="Well,", **options):
    return lp.read(pd.DataFrame({"before": [before], "text": [text]}), column="text", **options)


@pytest.mark.parametrize(
    ("text", "before", "note"),
    [
        ("*The keys is here.", "Well,", "'text': a leading \\*"),
        ("??Who did you see the man who met?", "Well,", "a leading"),
        ("His assistant\\'s hand.", "Well,", "'text': a backslash"),
        ("hand", "His assistant\\'s", "'before': a backslash"),
    ],
)
def test_marks(text, before, note):
    with pytest.warns(lp.LogprobeWarning, match=note):
        read(text, before, context_column="before")


@pytest.mark.parametrize("before", ["He feared a ______.", "He feared a _ .", "A story.\nThe ___ hung there."])
def test_a_blank_in_a_context(causal, before):
    texts = read("hive", before, context_column="before")
    with pytest.warns(lp.LogprobeWarning, match="row 1 .*: a blank"):
        lp.score(causal, texts)
    with pytest.warns(lp.LogprobeWarning, match="Text 0 and 1 more: a blank"):
        lp.score(causal, ["hive", "bee"], context=before)
    with pytest.warns(lp.LogprobeWarning, match="a blank"):
        lp.score(causal, read("hive", before, context_template="Story: {before}"))
    lp.score(causal, read("hive", before, context_template="Fill the blank: {before} Answer:"))


@pytest.mark.parametrize(
    "text",
    ["*Really* good.", "* one\n* two", "It is $\\frac{1}{2}$.", "C:\\Users\\me", "def __init__(self)", "?", "2 * 3"],
)
def test_marks_that_belong(text, recwarn):
    read(text, text, context_column="before")
    read("*The keys*are here.", region_marker="*")
    assert not recwarn


def test_one_position_for_two_columns(recwarn):
    def two(a, b, **positions):
        return lp.read(pd.DataFrame([{"a": a, "b": b, **positions}]), column=["a", "b"], position=list(positions))

    two("The keys are here.", "The keys is here.", at=3)
    two("He knew the man left.", "He knew that the man left.", at=5, at_b=6)
    assert not recwarn
    with pytest.warns(lp.LogprobeWarning, match=r"different critical words .*'left', 'man'"):
        two("He knew the man left.", "He knew that the man left.", at=5)


def test_a_position_counts_the_words_that_the_user_spaced(causal):
    table = pd.DataFrame({"text": ["那个 听说过 老板 的 顾客", "我喜欢吃寿司。", "ฉันกินข้าว ที่บ้านของเขา"], "at": 2})
    s = lp.score(causal, lp.read(table, column="text", position="at"))
    assert list(s.rows.critical_word) == ["听说过", "喜欢", "กิน"]
    assert s.texts.n_words[0] == 5
    with pytest.raises(lp.LogprobeError, match="words 1 to 5"):
        lp.score(causal, lp.read(table.assign(at=6)[:1], column="text", position="at"))


def test_a_repeated_sheet(cli):
    with pd.ExcelWriter("a.xlsx", engine="xlsxwriter") as book:
        for name in ("one", "two"):
            pd.DataFrame({"text": [f"Sheet {name}."]}).to_excel(book, sheet_name=name, index=False)
    ran = cli("score", "a.xlsx", "--sheet", "one", "--sheet", "two")
    assert "only 'two' is read" in ran.err
    assert "Sheet two." in ran.out
    assert "note" not in cli("score", "a.xlsx", "--sheet", "one").err
