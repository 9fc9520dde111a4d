import json

import pandas as pd
import pytest

import logprobe as lp


def test_each_string_of_a_list_gets_a_row_after_its_templated_context(causal, tmp_path):
    rows = [{"id": 7, "q": {"text": " Who? \n"}, "choices": ["the fox", "a dog"]}]
    rows.append({"id": 8, "q": {"text": "Why {not}?"}, "choices": ["so", "no", "go"]})
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    got = lp.score(causal, lp.read(tmp_path / "q.jsonl", column="choices", context_template="{q.text}\n{{A}}:")).rows
    contexts = ["Who?\n{A}:"] * 2 + ["Why {not}?\n{A}:"] * 3
    assert (list(got.id), list(got.choice)) == ([7, 7, 8, 8, 8], [0, 1, 0, 1, 2])
    assert list(got.logprob) == pytest.approx(list(lp.score(causal, got.choices, context=contexts).texts.logprob))


def test_a_fault_in_a_list_names_the_line_of_its_question(tmp_path):
    (tmp_path / "q.jsonl").write_text('{"c": ["a", "b"]}\n{"c": ["a", {"x": 1}]}\n')
    with pytest.raises(lp.LogprobeError, match="line 2"):
        lp.read(tmp_path / "q.jsonl", column="c")


@pytest.mark.parametrize("template", ["{q", "{}", "{q!r}", "{q:>9}", "plain", "{other}", "{q.__class__}x{w}"])
def test_a_template_only_names_columns(template):
    with pytest.raises(lp.LogprobeError):
        lp.read(pd.DataFrame({"q": ["a"], "text": ["b"]}), column="text", context_template=template)
