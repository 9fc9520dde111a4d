"""Tables that invite a wrong guess: they are read rightly, or with a note, or refused."""

import pandas as pd
import pytest
import xlsxwriter

import logprobe as lp
from logprobe.inputs.documents import make_documents


@pytest.fixture
def read(tmp_path):
    def written(name, content, **options):
        (tmp_path / name).write_text(content)
        return lp.read(tmp_path / name, **options)

    return written


@pytest.mark.parametrize("title", ["Sentence,,", "Study 1,May,"])
def test_a_title_that_looks_like_a_header(read, title):
    content = f"{title}\nid,sentence,kind\n1,Go on,x\n2,Stop it,y\n"
    assert list(read("a.csv", content, column="sentence")) == ["Go on", "Stop it"]
    with pytest.warns(lp.LogprobeWarning, match="taken for a title"):
        assert list(read("a.csv", content)) == ["Go on", "Stop it"]


@pytest.mark.parametrize("content", ["apple\npear\nplum\n", "Dogs bark\nCats purr\n"])
def test_a_bare_list_does_not_lose_its_first_text(read, content):
    with pytest.raises(lp.LogprobeError, match="header_row=0"):
        read("a.csv", content)
    assert list(read("a.csv", content, header_row=0)) == content.splitlines()


def test_a_groups_pieces_are_not_its_whole_sentence():
    table = pd.DataFrame({"item": 1, "sentence": "Dogs bark", "piece": ["Dogs", "bark"]})
    assert list(lp.read(table, group="item")) == ["Dogs bark"]


def test_one_record_with_a_list_of_objects_in_it(read):
    assert list(read("a.jsonl", '{"text": "Go on", "tags": [{"name": "a b"}]}\n')) == ["Go on"]


def test_a_space_after_each_comma(read):
    assert list(read("a.csv", 'id, sentence\n1, "Go, then"\n2, Stop it\n')) == ["Go, then", "Stop it"]


def test_quotes_that_swallow_rows_are_refused(read):
    with pytest.raises(lp.LogprobeError, match="line 2: quotes join lines"):
        read("a.tsv", 'word\titem\n"Go\t1\non\nnow"\t1\n', column="word")


@pytest.mark.parametrize(
    ("marked", "joiner", "text"),
    [
        ("John*'s dog*did*n't say*“*no*”", None, "John's dog didn't say “no”"),
        ('He said*"no"*to well-*known*, men', None, 'He said "no" to well-known, men'),
        ("The *foot*ball * team", "", "The football team"),
    ],
)
def test_what_takes_a_markers_place(marked, joiner, text):
    assert make_documents(lp.read(pd.Series([marked]), region_marker="*"), None, joiner).texts == [text]


def test_an_empty_first_region_keeps_the_others_numbers(causal):
    def regions(*texts):
        return lp.score(causal, lp.read(pd.Series(texts), region_marker="*")).regions.region_text.tolist()

    assert regions("Then*go", "*go") == ["Then", "go", "", "go"]
    assert regions("*Then*go*") == ["Then", "go"]


def test_merged_cells_and_formatted_numbers_in_a_workbook(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["before", "text"])
        sheet.merge_range("A2:A3", "It rose")
        sheet.write("B2", "a lot")
        sheet.write("B3", 0.5, book.add_format({"num_format": "0%"}))
    with pytest.raises(lp.LogprobeError, match="row 3: in 'text', the sheet shows a number"):
        lp.read(tmp_path / "a.xlsx", column="text")
    assert list(lp.read(tmp_path / "a.xlsx", column="text", as_typed=True)) == ["a lot", "0.5"]
    assert list(lp.read(tmp_path / "a.xlsx", column="before")) == ["It rose"] * 2


def test_a_quote_over_several_lines_of_one_column_is_ambiguous(read):
    content = 'text\n"I am late.\nForgive me."\nShe nodded.\n'
    with pytest.raises(lp.LogprobeError, match=r"line 2: .*quoting=standard.*quoting=none"):
        read("a.tsv", content)
    assert [len(read("a.tsv", content, quoting=quoting)) for quoting in ("standard", "none")] == [2, 3]
