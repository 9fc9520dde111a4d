import ast
import pickle
from pathlib import Path

import pytest

import logprobe as lp
from logprobe.core.errors import Place, gathering_notes, merge_notes, warn


def test_an_error_carries_its_facts_and_is_worded_when_it_is_shown():
    error = lp.LogprobeError(
        "{place:capital} has {count:bad cell} in {name}. Give top_k.",
        kind="bad cells",
        place=Place("row", 1, "a.csv"),
        count=2,
        option="top_k",
        name="row 1 {count} top_k",
    )
    assert (error.kind, error.place.number, error.count, error.option) == ("bad cells", 1, 2, "top_k")
    error.place = Place("row", 3, "a.csv")
    shown = error.worded(lambda words: words.replace("top_k", "--top-k"))
    assert shown == "Row 3 of a.csv has 2 bad cells in row 1 {count} top_k. Give --top-k."


def test_a_wording_without_details_is_no_template():
    assert str(lp.LogprobeError("There is no column {x}.", kind="no column", option="column")).endswith("{x}.")


def test_an_error_crosses_to_another_process_whole():
    error = pickle.loads(pickle.dumps(lp.LogprobeError("{place} is {what}.", place=Place("text", 4), what="odd")))
    assert (str(error), error.place) == ("text 4 is odd.", Place("text", 4))


def test_notes_of_one_kind_add_up_and_keep_the_first_place():
    with gathering_notes() as notes:
        for number, count in ((5, 1), (900, 2)):
            warn("{count:text}, from {place}.", kind="cut", place=Place("text", number), count=count)
        warn("Another.", kind="other")
    assert list(map(str, merge_notes(notes))) == ["3 texts, from text 5.", "Another."]
    assert notes[0].count == 1


def test_a_note_points_at_the_users_line():
    with pytest.warns(lp.LogprobeWarning) as caught:
        warn("A note.", kind="any")
    assert (caught[0].filename, caught[0].message.kind) == (__file__, "any")


def messages():
    for path in Path(lp.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "").startswith(("Logprobe", "warn")):
                yield f"{path.name}:{node.lineno}", node, {each.arg for each in node.keywords}


def test_no_template_is_an_f_string_whose_values_could_hold_braces():
    def is_f_string(node):
        return any(isinstance(each, ast.FormattedValue) for each in ast.walk(node.args[0]))

    assert [at for at, node, fields in messages() if fields - {"kind", "option", None} and is_f_string(node)] == []
