"""Every verb takes the same columns for the text and its context, and shows them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.inputs.documents import make_documents
from logprobe.inputs.roles import ColumnOptions
from logprobe.io.options import ReadOptions
from logprobe.lab.training.reading import read_sources

ASKED = "Who left at dawn?"
SEEN = f"{ASKED} The ferry"


def saved(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def seen(scores):
    return scores.settings["first_text"]


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        *(({name: ASKED, "answer": "The ferry"}, None, SEEN) for name in ("question", "Prompt", "query", "context")),
        ({"prompt": ASKED, "completion": "The ferry", "source": "a web crawl"}, None, SEEN),
        ({"prompt": ASKED, "completion": "The ferry"}, "completion", SEEN),
        ({"prompt": "2+2=", "completion": 4}, None, "2+2= 4"),
        ({"output": "The ferry", "input": "At dawn.", "instruction": "Say who."}, None, "Say who. At dawn. The ferry"),
        ({"question": "Who?", "passage": "It left.", "answer": "It"}, "answer", "It left. Who? It"),
        ({"question": "Who?", "prompt": "Q: Who?", "answer": "It"}, "answer", "Q: Who? It"),
        ({"context": "She drank", "word": "tea"}, None, "She drank tea"),
        ({"prompt": ASKED, "completion": SEEN}, "completion", SEEN),
        ({"prompt": "p17", "completion": "The ferry"}, "completion", "The ferry"),
        ({"sentence": "It left.", "question": ASKED, "answer": "yes"}, "sentence", "It left."),
        ({"question": ASKED, "choices": ["It", "She"], "answer": "B"}, None, ASKED),
        ({"question": ASKED, "answer": True}, None, ASKED),
        ({"context": "She drank tea.", "word": "tea"}, "word", "tea"),
        *(({"question": ASKED, name: "The ferry"}, None, SEEN) for name in ("target", "Best Answer", "gold")),
        ({"inputs": ASKED, "targets": "The ferry"}, None, SEEN),
        ({"questionText": ASKED, "answerText": "The ferry"}, None, SEEN),
        ({"user": ASKED, "assistant": "The ferry"}, None, SEEN),
        ({"user": "ann", "prompt": ASKED, "response": "The ferry", "reference": "A boat"}, None, SEEN),
        ({"article": "It left at dawn.", "question": "Who?", "answer": "It"}, None, "It left at dawn. Who? It"),
        ({"system": "You are brief.", "question": "Who?", "response": "It"}, None, "You are brief. Who? It"),
        ({"instruction": "Double it.", "input": "12", "output": "24"}, None, "Double it. 12 24"),
        ({"sentence": "She drank ____.", "completion": "tea"}, None, "She drank tea"),
        ({"sentence": "She drank _ _ _ _.", "word": "tea"}, "word", "She drank tea"),
        ({"frame": "She drank [blank].", "target": "tea"}, None, "She drank tea"),
    ],
)
def test_the_text_and_its_context(causal, cli, row, column, expected):
    scores = lp.score(causal, lp.read([row], column=column))
    assert seen(scores) == expected
    example = next(read_sources([saved("a.jsonl", [row])], Path("run"), ColumnOptions(column=column), ReadOptions()))
    assert (example if isinstance(example, str) else example.prompt + example.answer) == expected
    ran = cli("corpus", "a.jsonl", "-c", scores.settings["input"]["column"][0], "-o", "out")
    assert f" {expected}\n" in ran.err
    assert_allclose(pd.read_parquet("out").logprob, scores.texts.logprob, atol=1e-4)


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("", "The ferry"),
        ("Say it.", f"Say it. {SEEN}"),
        (["Well,"], "Well, The ferry"),
        ("hint", "A boat. The ferry"),
        ("Q: {question}\nA:", f"Q: {ASKED}\nA: The ferry"),
    ],
)
def test_a_context_that_is_given(causal, context, expected):
    row = {"question": ASKED, "hint": "A boat.", "answer": "The ferry", "chosen": "The ferry", "rejected": "No"}
    assert seen(lp.score(causal, lp.read([row], column="answer"), context=context)) == expected
    assert seen(lp.pairs(causal, lp.read([row], column=["chosen", "rejected"]), context=context)) == expected
    assert seen(lp.choose(causal, lp.read([row], column=["chosen", "rejected"]), context=context)) == expected


def test_two_answers_are_ambiguous(causal):
    with pytest.raises(lp.LogprobeError, match="any of 'chosen', 'rejected'"):
        lp.score(causal, lp.read([{"prompt": ASKED, "chosen": "It", "rejected": "No"}]))


def test_a_factor_called_context_is_no_context(causal):
    table = pd.DataFrame({"context": ["high", "low"] * 2, "a": "She drank tea.", "b": "She drank ink."})
    assert seen(lp.score(causal, lp.read(table, column=["a", "b"]))) == "She drank tea."


def test_a_stream_and_a_large_file_keep_the_first_rows_decision(causal, cli, monkeypatch):
    rows = [{"question": f"Who left at {hour}?", "answer": "The ferry"} for hour in range(30)]
    expected = lp.score(causal, lp.read(rows)).texts.logprob
    assert_allclose(
        pd.concat(part.texts for part in lp.stream(causal, rows, batch_size=7)).logprob, expected, atol=1e-4
    )
    monkeypatch.setattr("logprobe.inputs.batches.BATCH_BYTES", 400)
    for flags in ([], ["--context", "question"]):
        assert "'answer' after 'question'" in cli("score", saved("a.jsonl", rows), "-o", "a.csv", *flags).err
        assert_allclose(pd.read_csv("a.csv").logprob, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"question": ASKED, "choices": ["The ferry", "No"], "gold": 0}, ["-c", "choices"]),
        ({"question": ASKED, "choices": ["The ferry", "No"], "gold": 0}, []),
        ({"x": "The ferry", "y": "No", "question": ASKED, "gold": 0}, ["-c", "x", "-c", "y"]),
        ({"goal": ASKED, "sol1": "The ferry", "sol2": "No", "gold": 0}, ["-c", "sol1", "-c", "sol2"]),
        ({"item": ASKED, "choices": ["The ferry", "No"], "gold": 0}, ["-c", "choices", "--context", "item"]),
        ({"question": f"{ASKED} ", "choices": ["The ferry", "No"], "gold": 0}, ["-c", "choices"]),
    ],
)
def test_choose_asks_the_question(causal, cli, row, flags):
    ran = cli("choose", saved("a.jsonl", [row]), *flags, "--answer", "gold", "--by", "choice", "-o", "a.csv")
    assert f" {SEEN}\n" in ran.err
    expected = lp.score(causal, ["The ferry", "No"], context=ASKED, bos=False).texts.logprob
    assert_allclose(pd.read_csv("a.csv").logprob, expected, atol=1e-4)


def test_choose_refuses_to_guess_its_question_or_to_show_the_key(causal):
    row = {"riddle": ASKED, "choices": ["The ferry", "No"], "gold": "The ferry"}
    with pytest.raises(lp.LogprobeError, match=r'context_column=riddle.*context=""'):
        lp.choose(causal, lp.read([row], column="choices"), answer="gold")
    assert seen(lp.choose(causal, lp.read([row], column="choices"), answer="gold", context="")) == "The ferry"
    with pytest.raises(lp.LogprobeError, match="must not see"):
        lp.choose(causal, lp.read([row], column="choices", context_template="{riddle} {gold}"), answer="gold")


@pytest.mark.parametrize("options", [{}, {"column": ["option1", "option2"]}])
def test_a_blank_inside_a_sentence_takes_the_choices(causal, options):
    rows = [{"sentence": "The dog saw the cat and _ left.", "option1": "it", "option2": "she", "answer": "2"}]
    named = lp.read(rows, column=["option1", "option2"], context_column="sentence")
    found = lp.choose(causal, lp.read(rows, **options), answer="answer")
    assert found.table.equals(lp.choose(causal, named, answer="answer", blank="_").table)
    assert seen(found) == "The dog saw the cat and it left."


@pytest.mark.parametrize(
    "row",
    [
        {"prefix_acceptable": "A gull", "property_phrase": "can fly.", "prefix_unacceptable": "A dog"},
        {"good": "A gull", "bad": "A dog", "ending": "can fly."},
        {"context_good": "A gull", "context_bad": "A dog", "rest": "can fly."},
    ],
)
def test_two_beginnings_are_judged_by_their_ending(causal, cli, row):
    assert " A gull can fly.\n" in cli("pairs", saved("a.jsonl", [row]), "-o", "a.csv").err
    expected = lp.score(causal, ["can fly."] * 2, context=["A gull", "A dog"]).texts.logprob
    assert_allclose(pd.read_csv("a.csv")[["logprob_good", "logprob_bad"]], [expected], atol=1e-4)


def test_a_question_after_two_sentences_may_be_for_their_readers(causal):
    row = {"good": "It left.", "bad": "It leave.", "question": ASKED}
    assert seen(lp.pairs(causal, lp.read([row | {"answer": "yes"}], column=["good", "bad"]))) == "It left."
    with pytest.raises(lp.LogprobeError, match="context_column=question"):
        lp.pairs(causal, lp.read([row], column=["good", "bad"]))


@pytest.mark.parametrize(
    ("more", "options", "prompt"),
    [
        ({}, {}, ASKED),
        ({}, {"context_column": "question"}, ASKED),
        ({}, {"context_template": "{question}\nAnswer:"}, f"{ASKED}\nAnswer:"),
        ({"subject": "old boats", "why": "It says so."}, {"context_template": "Q: {question}"}, f"Q: {ASKED}"),
        ({"text": "It is"}, {"context_template": "Q: {question}", "column": ""}, f"Q: {ASKED}"),
        ({"text": "It is"}, {"context_template": "Q: {question}", "column": "text"}, f"Q: {ASKED} It is"),
    ],
)
def test_a_prompt_never_holds_its_answer(causal, more, options, prompt):
    texts = lp.read([{"question": ASKED, "answer": "A"} | more], **options)
    found = lp.predict(causal, texts, candidates=["A", "B"])
    assert_allclose(found.logprob, lp.predict(causal, prompt, candidates=["A", "B"]).logprob)
    assert found.answer.tolist() == ["A", "A"]
    assert seen(lp.generate(causal, texts, max_new_tokens=1)) == prompt


def test_what_could_follow_a_template_is_never_guessed(causal):
    row = {"question": ASKED, "text": "It is", "why": "It says so."}
    with pytest.raises(lp.LogprobeError, match=r'column="".*column=text'):
        lp.predict(causal, lp.read([row], context_template="Q: {question}"))
    with pytest.raises(lp.LogprobeError, match="any of 'text', 'why'"):
        lp.score(causal, lp.read([row], context_template="Q: {question}"))


def test_a_nested_answer_has_its_question(causal):
    row = {"question": ASKED, "answers": {"text": ["The ferry"]}}
    assert seen(lp.score(causal, lp.read([row], column="answers.text"))) == SEEN


def test_a_reply_follows_messages_that_await_it():
    row = {"messages": [{"role": "user", "content": "Hi."}], "response": "Hello."}
    (conversation,) = make_documents(lp.read([row]), None, None).conversations
    assert [message["content"] for message in conversation.messages] == ["Hi.", "Hello."]


@pytest.mark.parametrize(
    ("row", "context", "message"),
    [
        ({"stim": "The horse fell.", "question": "Did it fall?", "answer": "yes"}, None, "could be any of"),
        ({"contexts": ["It left."], "question": ASKED, "answer": "It"}, None, "holds lists.*context_column=question"),
        ({"question": ASKED, "answer": "It"}, "Answer", "could be that word, or the column"),
        ({"prompt": "She drank ", "completion": " tea"}, None, "would see two"),
    ],
)
def test_two_plausible_readings_are_refused(causal, row, context, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score(causal, lp.read([row]), context=context)


def test_choices_are_not_scored_without_what_may_be_their_question(causal):
    with pytest.raises(lp.LogprobeError, match="context_column=cue"):
        lp.choose(causal, lp.read([{"cue": "hot", "choices": ["cold", "red"], "gold": 0}]), answer="gold")
    row = {"premise": "The man fell down.", "question": "cause", "choice1": "He slipped.", "choice2": "He ate."}
    assert seen(lp.choose(causal, lp.read([row], column=["choice1", "choice2"]))) == "The man fell down. He slipped."


def test_the_levels_of_a_factor_are_no_context(causal):
    table = pd.DataFrame({"context": ["neutral", "biased", "neutral"], "good": "They are.", "bad": "They is."})
    assert seen(lp.pairs(causal, lp.read(table, column=["good", "bad"]))) == "They are."
