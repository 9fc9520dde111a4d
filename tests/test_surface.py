"""Whatever is public is kept for good. surface.txt lists it: a change may add to a line or add one, and no more."""

import dataclasses
import inspect
import runpy
from collections import defaultdict
from pathlib import Path

from samples import ROOT

import logprobe as lp
from logprobe.server.app import live_app
from logprobe.server.settings import Settings
from logprobe.server.wish import Prompt, Wish

REFERENCE = runpy.run_path(ROOT / "scripts/command_reference.py")
VERBS, value_of = dict(REFERENCE["verbs"]()), REFERENCE["value_of"]
MADE_BY_USERS = (lp.Jacobian, lp.nn.CausalLinear, lp.nn.CausalMLP)  # other classes are only ever returned


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(name, cls):
    if cls in MADE_BY_USERS:
        yield signature(name, cls)
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    public = sorted(each for each in {*fields, *vars(cls), *inspect.get_annotations(cls)} if not each.startswith("_"))
    methods = [each for each in public if inspect.isroutine(getattr(cls, each, None))]
    yield f"class {name}: {' '.join(each for each in public if each not in methods)}".rstrip(": ")
    yield from (signature(f"{name}.{each}", getattr(cls, each)) for each in methods)


def library(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from library(value)
        elif inspect.isclass(value):
            yield from members(name, value)
        else:
            yield signature(name, value) if callable(value) else name


def flag(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar
    default = "" if parameter.default in (None, False) else f"={parameter.default}"
    names = "/".join([*parameter.opts, *parameter.secondary_opts]) + "…" * parameter.multiple
    return names + value_of(parameter) + default


def surface():
    yield from library(lp)
    yield from (" ".join([verb, *sorted(map(flag, command.params))]) for verb, command in VERBS.items())
    bodies = {"/api/score": Wish.model_fields, "/api/generate": Prompt.model_fields}
    for route in live_app(Settings(), None).routes:
        yield " ".join([*route.methods, route.path, *bodies.get(route.path, ())])
    yield " ".join(["view --config:", *Settings.model_fields])


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_a_flag_takes_one_kind_of_value_and_has_one_short_form_in_every_verb():
    kinds, meanings = defaultdict(set), defaultdict(set)
    for parameter in (each for command in VERBS.values() for each in command.params):
        if parameter.param_type_name == "option" and parameter.name != "by":  # each verb has tables of its own
            kinds[parameter.name].add((value_of(parameter).replace("path", "str"), *parameter.opts))
            for name in parameter.opts:
                meanings[name].add(parameter.name)
    assert {name: found for name, found in (kinds | meanings).items() if len(found) > 1} == {}


def test_the_flags_of_a_verb_carry_the_python_names_and_defaults():
    functions = {"score": lp.score, "predict": lp.predict, "pairs": lp.pairs, "compare": lp.compare}
    functions |= {"bias": lp.head_bias, "generate": lp.generate, "train": lp.train, "corpus": lp.score_corpus}
    for verb, function in (functions | {"calibrate temperature": lp.fit_temperature}).items():
        flags = {each.name: each.default for each in VERBS[f"logprobe {verb}"].params}
        for each in inspect.signature(function).parameters.values():
            if each.kind == each.KEYWORD_ONLY:
                assert flags[each.name] in (each.default, None), (verb, each.name)
