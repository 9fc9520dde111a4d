"""Rows are joined as a writer would have written them."""

import pandas as pd
import pytest

import logprobe as lp


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ("I|do|n't|know|John|'s|dog|.", "I don't know John's dog."),
        ("They|’re|sure|we|'LL|get|'em", "They’re sure we'LL get 'em"),
        ('He|said|,|"|Go|home|,|"|and|"|stay|"|.', 'He said, "Go home," and "stay".'),
        ('He said, "|Go|home."|Then|left', 'He said, "Go home." Then left'),
        ('"Go|home|"|he|said', '"Go home" he said'),
        ("He|said|'|it|'s|so|'|twice", "He said 'it's so' twice"),
        ("the|dogs|'|bowls", "the dogs' bowls"),
        ("“|A|‘|b|’|c|”|d", "“A ‘b’ c” d"),
        ("Er|sagte|„|ja|“|und|»|nein|«|dazu", "Er sagte „ja“ und »nein« dazu"),
        ("a|(|b|[|c|]|)|{|d|}|e", "a (b [c]) {d} e"),
        ("It|costs|$|5|,|or|10|%|more", "It costs $5, or 10% more"),
        ("l'|homme|qu’|il|voit", "l'homme qu’il voit"),
        ("¿|Qué|?", "¿Qué?"),
        ("他|在|2020|年|买|了|3|个|iPhone|。", "他在2020年买了3个iPhone。"),
        ("他|说|：|“|去|New|York|吧|”|了", "他说：“去New York吧”了"),
        ("The|word|寿司|means|sushi", "The word 寿司 means sushi"),
        ("the|letter|'s'|is|here", "the letter 's' is here"),
        ("rock|'n'|roll|-|or|not", "rock 'n' roll - or not"),
    ],
)
def test_spaces(rows, text):
    assert list(lp.read(pd.DataFrame({"item": 1, "word": rows.split("|")}), group="item")) == [text]


def test_a_joiner_overrules_them(causal):
    rows = lp.read(pd.DataFrame({"item": 1, "word": ["I", "do", "n't", "(", "go"]}), group="item")
    assert list(lp.score(causal, rows, joiner=" ").texts.text) == ["I do n't ( go"]


def test_digits_among_marked_chinese():
    texts = lp.read(pd.DataFrame({"text": ["他*买了*3*本书", "他 *买了* 3*本书"]}), region_marker="*")
    assert list(texts) == ["他买了3本书", "他买了 3本书"]
