"""A long conversation is rendered in linear time where the template allows it, and always as it is turn by turn."""

from dataclasses import asdict

import pytest
import tiny
from numpy.testing import assert_equal

from logprobe.inputs.documents import make_documents
from logprobe.inputs.tokens import chat_template
from logprobe.inputs.tokens.tokenizing import tokenize_documents
from logprobe.inputs.tokens.vocabulary import Vocabulary

CALLS = "{% for c in m.tool_calls or [] %} CALL {{ c.function.name }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"


def template(body="{{ m.content }}", before="", prompt=PROMPT, end="</s>\n"):
    return before + "{% for m in messages %}<s>{{ m.role }}\n" + body + CALLS + end + "{% endfor %}" + prompt


def opening(condition):
    """Return a generation prompt that sometimes begins the reply."""
    return "{% if add_generation_prompt %}<s>assistant\n{% if " + condition + " %}The{% endif %}{% endif %}"


KEEPING = {
    "plain": template(),
    "default system": template(before="{% if messages[0].role != 'system' %}<s>system\nBe brief.</s>{% endif %}"),
    "no generation prompt": template(prompt=""),
    "remembers the last role": template(
        "{% if m.role == 'tool' %}{% set ns.tool = true %}{% else %}{% set ns.tool = false %}{% endif %}"
        "{{ m.content }}",
        before="{% set ns = namespace(tool=false) %}",
        prompt=opening("ns.tool"),
    ),
    "no end marker": template(end="\n"),
    "looks at neighbours": template(
        "{% if loop.index0 and messages[loop.index0 - 1].tool_calls %}= {% endif %}{{ m.content }}"
    ),
}
OTHERS = {
    "drops old reasoning": template(
        "{% if loop.last and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    ),
    "numbers messages": template("{{ loop.index }}. {{ m.content }}"),
    "marks one message": template("{% if loop.index == 26 %}Halfway. {% endif %}{{ m.content }}"),
    "counts messages first": template(before="{{ messages | length }} messages\n"),
    "forgets old messages": template("{% if loop.revindex < 9 %}{{ m.content }}{% endif %}"),
    "prompt by length": template(prompt=opening("messages | length == 26")),
    "prompt by counter": template(
        "{% set ns.n = ns.n + 1 %}{{ m.content }}", before="{% set ns = namespace(n=0) %}", prompt=opening("ns.n == 26")
    ),
    "prompt by a variable": template(before="{% set n = messages | length %}", prompt=opening("n == 26")),
    "prompt inside the loop": template(
        end="</s>\n{% if loop.last %}" + opening("loop.index == 26") + "{% endif %}", prompt=""
    ),
    "prompt by an earlier message": template(
        prompt=opening("' 9 ' in messages | join and ' 13 ' not in messages | join")
    ),
    "shows old reasoning while calling": template(
        "{% if m.reasoning and messages[-1].tool_calls and m.content != messages[-1].content and loop.index > 8 %}"
        "<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    ),
    "prompt by memory": template(
        "{% if ' 9 ' in m.content %}{% set ns.on = true %}{% elif ' 13 ' in m.content %}{% set ns.on = false %}"
        "{% endif %}{{ m.content }}",
        before="{% set ns = namespace(on=false) %}",
        prompt=opening("ns.on"),
    ),
}


def conversation(n_turns):
    messages = [{"role": "system", "content": "Answer."}]
    for i in range(n_turns):
        reply = {"role": "assistant", "content": f"The keys {i} are here ", "weight": int(i % 7 != 3)}
        if i % 5 == 2:
            reply |= {"tool_calls": [{"name": "find"}], "reasoning": "Look."}
        role = "tool" if i % 5 == 3 else "user"
        messages += [{"role": role, "content": f"Where is </s> key {i} now?"}, reply]
    return messages


def tokenize(tokenizer, n_turns):
    documents = make_documents(conversation(n_turns), None, None)
    return tokenize_documents(Vocabulary(tokenizer), documents, "tiny", end_of_turn=True)


@pytest.mark.parametrize("name", KEEPING | OTHERS)
def test_the_turns_are_those_of_rendering_each_after_all_before(name, monkeypatch):
    tokenizer = tiny.causal_tokenizer(chat_template=(KEEPING | OTHERS)[name])
    found = tokenize(tokenizer, 24)
    monkeypatch.setattr(chat_template, "_FEW_TURNS", 1000)
    expected = tokenize(tokenizer, 24)
    assert found.texts == expected.texts
    assert list(map(str, found.notes)) == list(map(str, expected.notes))
    assert_equal(asdict(found.encoded), asdict(expected.encoded))
    assert_equal(asdict(found.turns), asdict(expected.turns))


@pytest.mark.parametrize("name", KEEPING)
def test_four_times_the_turns_render_about_four_times_the_characters(name, monkeypatch):
    tokenizer = tiny.causal_tokenizer(chat_template=KEEPING[name])
    apply = tokenizer.apply_chat_template
    sizes = []

    def counting(*args, **options):
        rendered = apply(*args, **options)
        sizes[-1] += len(rendered)
        return rendered

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    for n_turns in (30, 120):
        sizes.append(0)
        tokenize(tokenizer, n_turns)
    assert sizes[1] < 5 * sizes[0]
