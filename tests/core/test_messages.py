import ast
import pickle
import re
from pathlib import Path
from string import Formatter

import pytest

import logprobe as lp
from logprobe.cli.messages import with_flags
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


@pytest.fixture(scope="module")
def messages():
    """Every error and note in the source whose wording is written at the call, or in a variable just before it."""
    found = []
    for path in Path(lp.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        assigned = {(ast.unparse(n.targets[0]), n.end_lineno + 1): n.value for n in nodes if isinstance(n, ast.Assign)}
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            if (maker := getattr(call.func, "id", "")) in ("LogprobeError", "LogprobeWarning", "warn"):
                wording = assigned.get((getattr(call.args[0], "id", ""), call.lineno), call.args[0])
                if isinstance(wording, ast.Constant | ast.JoinedStr):
                    found.append((f"{path.name}:{call.lineno}", maker, wording, {each.arg for each in call.keywords}))
    assert len(found) > 300
    return found


def test_no_template_is_an_f_string_whose_values_could_hold_braces(messages):
    templates = [(at, wording) for at, _, wording, fields in messages if fields - {"kind", "option", None}]
    assert [at for at, wording in templates if isinstance(wording, ast.JoinedStr)] == []


def test_every_note_has_a_kind(messages):
    assert [at for at, maker, _, fields in messages if maker != "LogprobeError" and not fields & {"kind", None}] == []


def test_every_template_gets_the_values_that_it_names(messages):
    missing = []
    for at, _, wording, fields in messages:
        if isinstance(wording, ast.Constant) and None not in fields and fields - {"kind", "option"}:
            named = {re.match(r"\w*", name)[0] for _, name, _, _ in Formatter().parse(wording.value) if name}
            missing += [(at, name) for name in named - fields]
    assert missing == []


def test_the_command_line_spells_an_empty_value_with_a_space():
    assert with_flags("Give context='' or bos=False.", {"context": "--context", "bos": "--bos"}) == (
        "Give --context '' or --no-bos."
    )
