"""Whatever is released is kept for good. surface.txt lists it, and a change may only add to it."""

import inspect
from collections import defaultdict

import surface
from surface import REFERENCE, VERBS

import logprobe as lp

value_of = REFERENCE["value_of"]


def is_kept(fact, facts):
    """A flag that takes any string takes what were its choices."""
    flag, _, value = fact.partition(" ")
    return fact in facts or (flag.startswith("--") and bool(value) and f"{flag} str" in facts)


@surface.needs_flag_types
def test_nothing_that_was_released_is_removed_or_changed(shell):
    now = surface.surface()
    lost = [
        (subject, fact)
        for subject, facts in surface.pinned().items()
        for fact in facts
        if not is_kept(fact, now[subject])
    ]
    assert lost == []


def test_an_addition_keeps_every_fact_and_a_break_loses_one():
    released = set(surface.arguments(lambda model, texts=None, *, k=10: None))
    assert released <= set(surface.arguments(lambda model, texts=None, more=0, *, new=1, k=10: None))
    breaks = [
        lambda model, texts=None, *, k=5: None,
        lambda model, texts=None, *, top=10: None,
        lambda model, more=0, texts=None, *, k=10: None,
        lambda model, *, texts=None, k=10: None,
        lambda model, texts=None, *, k=10, new: None,
    ]
    assert not any(released <= set(surface.arguments(function)) for function in breaks)


@surface.needs_flag_types
def test_a_flag_takes_one_kind_of_value_and_has_one_short_form_in_every_verb():
    kinds, meanings = defaultdict(set), defaultdict(set)
    for parameter in (each for command in VERBS.values() for each in command.params):
        if parameter.param_type_name == "option" and parameter.name != "by":  # each verb has tables of its own
            kinds[parameter.name].add((value_of(parameter).replace("path", "str"), *parameter.opts))
            for name in parameter.opts:
                meanings[name].add(parameter.name)
    del kinds["layers"]  # train takes how many, and score which
    assert {name: found for name, found in (kinds | meanings).items() if len(found) > 1} == {}


def test_the_flags_of_a_verb_carry_the_python_names_and_defaults():
    functions = {"score": lp.score, "predict": lp.predict, "pairs": lp.pairs, "compare": lp.compare}
    functions |= {"bias": lp.head_bias, "generate": lp.generate, "train": lp.train, "corpus": lp.score_corpus}
    functions |= {"choose": lp.choose, "filter": lp.filter_corpus, "regress": lp.fit_reading_times}
    for verb, function in (functions | {"calibrate temperature": lp.fit_temperature}).items():
        flags = {each.name: each.default for each in VERBS[f"logprobe {verb}"].params}
        for each in inspect.signature(function).parameters.values():
            if each.kind == each.KEYWORD_ONLY:
                flag = {"limits": "limit"}.get(each.name, each.name)  # which is given once for each
                assert flags[flag] in (each.default, None), (verb, each.name)
