"""All that a user's program can rely on, as facts about each name, verb, route and result.

At a release, `python tests/surface.py > tests/surface.txt` adds what is new to the pinned list.
"""

import dataclasses
import inspect
import json
import runpy
import tempfile
import warnings
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import samples
import tiny
from fastapi.testclient import TestClient
from typer.core import TyperOption

import logprobe as lp
from logprobe.viewer.app import live_app
from logprobe.viewer.forms import GenerateRequest, ScoreRequest
from logprobe.viewer.guard import Guard
from logprobe.viewer.settings import Settings

REFERENCE = runpy.run_path(samples.ROOT / "scripts/command_reference.py")
VERBS = dict(REFERENCE["verbs"]())
PINNED = Path(__file__).with_name("surface.txt")
MADE_BY_USERS = (lp.Jacobian, lp.nn.CausalLinear, lp.nn.CausalMLP)  # other classes are only ever returned
GPT2, BERT, CHAT = "openai-community/gpt2", "google-bert/bert-base-cased", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEPARATOR = " · "
needs_flag_types = pytest.mark.skipif(
    not hasattr(TyperOption, "display_type"), reason="This typer is too old to list what follows each flag."
)


def arguments(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield "requires " + (",".join(each.name for each in parameters if each.default is each.empty) or "nothing")
    for place, each in enumerate(parameters):
        if each.kind != each.KEYWORD_ONLY:
            yield f"{place}:{each.name}"
        if each.default is not each.empty:
            yield f"{each.name}={each.default!r}"


def members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    public = sorted(each for each in {*fields, *vars(cls), *inspect.get_annotations(cls)} if not each.startswith("_"))
    methods = [each for each in public if inspect.isroutine(getattr(cls, each, None))]
    protocols = [each for each in ("__getitem__", "__iter__", "__len__", "_repr_html_") if hasattr(cls, each)]
    bases = [f"is {base.__name__}" for base in cls.__mro__[1:]]
    yield f"class {name}", [*bases, *protocols, *(each for each in public if each not in methods)]
    if cls in MADE_BY_USERS:
        yield name, arguments(cls)
    for method in methods:
        yield f"{name}.{method}", arguments(getattr(cls, method))


def library(module):
    yield module.__name__, sorted(module.__all__)
    for short in sorted(module.__all__):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from library(value)
        elif inspect.isclass(value):
            yield from members(name, value)
        elif callable(value):
            yield name, arguments(value)


def flags(command):
    yield "requires " + (",".join(each.name for each in command.params if each.required) or "nothing")
    for each in command.params:
        if each.param_type_name == "argument":
            yield each.metavar
            continue
        for name in [*each.opts, *each.secondary_opts]:
            yield f"{name}={each.default}"
            yield from [f"{name} repeats"] * each.multiple
            yield from (f"{name} {value}" for value in REFERENCE["value_of"](each).strip("<>").split("|") if value)


def fields(form):
    yield "requires " + (",".join(name for name, each in form.model_fields.items() if each.is_required()) or "nothing")
    yield from (f"{name}={each.default!r}" for name, each in form.model_fields.items() if not each.is_required())


def keys(mapping):
    for key, value in mapping.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in keys(value))


def parts(name, result):
    """The columns of a result's tables, and the keys of its dictionaries."""
    if isinstance(result, pd.DataFrame):
        yield name, [f"{column}:{kind}" for column, kind in result.dtypes.items()]
    elif isinstance(result, dict):
        yield name, keys(result)
    elif type(result).__name__ in lp.__all__:
        for attribute in dir(result):
            if not attribute.startswith("_"):
                yield from parts(f"{name}.{attribute}", getattr(result, attribute))


def results():
    causal, masked, other = lp.load(GPT2), lp.load(BERT), lp.load("EleutherAI/pythia-70m")
    texts = samples.sentences(24, 30)
    unigrams, calibration = lp.unigrams(causal, texts), lp.fit_length(lp.score(causal, texts))
    extras = {"entropy": True, "rank": True, "top_k": 2, "word_boundary": True, "jacobian": True, "bias_scale": 0.5}
    garden = lp.score(
        causal, lp.read("garden.xlsx", column=["ambiguous", "control"], position=["ambiguous_at", "control_at"])
    )
    comparison, bias = lp.compare([causal, other], texts), lp.head_bias(causal, texts)
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "The ferry left."}]
    yield "score", lp.score(causal, texts)
    yield "score with extras", lp.score(causal, texts, unigrams=unigrams, **extras)
    yield "score calibrated", lp.score(causal, texts, calibration=calibration).texts
    yield "score after a context", lp.score(causal, texts, context="At sea.", context_gain=True)
    yield "score a sample", lp.score(masked, texts, mask_probability=0.3)
    yield "score a conversation", lp.score(CHAT, [messages])
    yield "score words", lp.score(causal, lp.read("all_stories.tok", column="word", group="item", order="zone"))
    yield "score positions", garden
    yield "effects", garden.effects(condition="construction")
    yield "fit_length", calibration
    yield "fit_length.apply", calibration.apply(lp.score(causal, texts))
    yield "pairs", lp.pairs(causal, texts[:2], texts[2:4], group=["a", "b"], criterion="slor", unigrams=unigrams)
    yield "predict", lp.predict(causal, "The")
    yield "predict candidates", lp.predict(causal, "The", candidates=["ferry"])
    yield "compare", comparison
    yield "compare.disagreements", comparison.disagreements()
    yield "fit_temperature", lp.fit_temperature(causal, texts)
    yield "head_bias", bias
    yield "head_bias.extremes", bias.extremes()
    yield "generate", lp.generate(causal, "The", max_new_tokens=5)
    yield "sweep", lp.sweep(causal, texts, judge=other, bias_scales=[1], temperatures=[2], max_new_tokens=5)
    yield "audit", lp.audit(causal)
    yield "score_corpus", lp.score_corpus(causal, "data", "out", tokens=True)
    yield "corpus shards", pd.read_parquet("out")
    yield "corpus tokens", pd.read_parquet("out/__logprobe/tokens")
    lp.train(texts, "trained", steps=2, width=16, layers=1, progress=False)
    yield "train metrics", json.loads(Path("trained/metrics.jsonl").read_text().splitlines()[-1])


def routes():
    app = live_app(Settings(), Guard("t"))
    client = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer t"})
    yield "routes", [f"{method} {route.path}" for route in app.routes for method in route.methods]
    yield "view --config", fields(Settings)
    yield "POST /api/score", fields(ScoreRequest)
    yield "POST /api/generate", fields(GenerateRequest)
    yield "GET /api/settings", keys(client.get("/api/settings").json())
    for path, body in [("score", {"versus": CHAT}), ("score", {"model": BERT}), ("generate", {})]:
        for event in map(json.loads, client.post(f"/api/{path}", json=body | {"text": tiny.STORY}).iter_lines()):
            yield f"event {event['event']}", keys(event)


def surface():
    """Call it among the files of samples.py."""
    found = defaultdict(dict)
    with warnings.catch_warnings(action="ignore"):  # random models earn many
        commands = [(verb, flags(command)) for verb, command in VERBS.items()]
        returned = [each for name, result in results() for each in parts(f"result of {name}", result)]
        for subject, facts in [*library(lp), *commands, *routes(), *returned]:
            found[subject] |= dict.fromkeys(facts)
    return found


def pinned():
    lines = (line.split(SEPARATOR) for line in PINNED.read_text().splitlines())
    return {subject: facts for subject, *facts in lines}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        samples.write_all(Path(folder))
        for subject, facts in surface().items():
            print(subject, *facts, sep=SEPARATOR)
