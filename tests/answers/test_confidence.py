"""How sure an answer was: from saved replies in all their forms, from `generate`, and from a local model."""

import io
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sample_files.answers import reply

import logprobe as lp

PIECES = [("It", -0.1, -2.5), (" was", -0.2, -2.0), (" 1902", -1.1, -0.8)]
ENTRIES = reply(PIECES)["choices"][0]["logprobs"]["content"]
FIGURES = ["probability", "weakest_word", "weakest_probability", "min_margin", "entropy_lower_bound_bits"]


@pytest.fixture
def save(tmp_path):
    def write(*records, name="replies.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write


def test_the_figures_of_an_answer(save):
    scores = lp.open(save(reply(PIECES, correct=False, weight=0.5)))
    entropy = np.mean([sum(-math.exp(each) * each / math.log(2) for each in values) for _, *values in PIECES])
    assert scores.texts.loc[0, FIGURES].tolist() == pytest.approx(
        [math.exp(-1.4), "1902", math.exp(-1.1), -0.3, entropy]
    )
    assert list(scores.rows.columns[:4]) == ["correct", "weight", "text_id", "text"]
    assert "'1902', at 0.333" in repr(scores)
    assert "at least" in repr(scores)


def test_a_token_without_a_value_is_the_weakest_and_leaves_no_probability(save):
    row = lp.open(save(reply([("Oslo", -9999, -0.1), (" is", -1, -2)]))).texts.iloc[0]
    assert row.weakest_word == "Oslo"
    assert row[["probability", "min_margin"]].isna().all()


def completion(entries, finish_reason):
    logprobs = {"tokens": [each["token"] for each in entries], "token_logprobs": [each["logprob"] for each in entries]}
    choice = {"index": 0, "text": "".join(logprobs["tokens"]), "logprobs": logprobs, "finish_reason": finish_reason}
    return {"id": "c", "object": "text_completion", "choices": [choice]}


RESPONSE = {"object": "response", "output": [{"content": [{"text": "It was 1902", "logprobs": ENTRIES}]}]}
FORMS = {
    "wrapped": [{"reply": reply(PIECES)}],
    "completions": [completion(ENTRIES, "stop")],
    "completions, streamed": [*(completion([each], None) for each in ENTRIES), completion([], "stop")],
    "Ollama, streamed": [
        *({"model": "m", "message": {"content": each["token"]}, "logprobs": [each], "done": False} for each in ENTRIES),
        {"model": "m", "message": {"content": ""}, "done": True, "eval_count": 3},
    ],
    "llama-server": [{"id_slot": 0, "content": "It was 1902", "stop": True, "completion_probabilities": ENTRIES}],
    "Responses, streamed": [
        {"type": "response.output_text.delta", "sequence_number": 1, "delta": "It", "logprobs": ENTRIES[:1]},
        {"type": "response.completed", "sequence_number": 2, "response": RESPONSE},
    ],
    "two lists": [{"tokens": ["It", " was", " 1902"], "logprobs": [-0.1, -0.2, -1.1]}],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_reply_is_one_answer_with_its_own_fields(form, save):
    records = [[*FORMS[form][:-1], FORMS[form][-1] | {"item": item}] for item in (1, 2)]
    rows = lp.open(save(*records[0], *records[1])).rows
    assert rows[["item", "text"]].to_numpy().tolist() == [[1, "It was 1902"], [2, "It was 1902"]]
    assert rows.probability.tolist() == pytest.approx([math.exp(-1.4)] * 2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"choices": [{"message": {"content": "Hi"}, "logprobs": None}]}, "holds no log-probabilities"),
        ({"choices": [{"text": "Hi", "logprobs": [-0.5]}]}, "numbers without their 'tokens'"),
        ({"tokens": ["a", "b"], "logprobs": [-0.5]}, "2 tokens, 1 values"),
        ({"choices": [{"logprobs": {"content": [{"token": "a"}]}}]}, "'logprob' is missing"),
        ({"a": reply(PIECES), "b": reply(PIECES)}, "a reply in each of 'a', 'b'"),
        ({"note": "no reply"}, "only 'note'"),
    ],
)
def test_a_bad_reply_is_refused_with_its_line(bad, message, save):
    with pytest.raises(lp.LogprobeError, match=message) as refusal:
        lp.open(save(reply(PIECES), bad))
    assert (refusal.value.place.unit, refusal.value.place.number) == ("line", 2)


@pytest.mark.parametrize("before", ["", "Here:\n```json\n", "<think>[1] or {</think>"])
def test_each_value_of_a_json_answer_has_its_probability(before, save):
    tokens = [
        before + '{"',
        'a\\"b',
        '": "',
        "New",
        " York",
        '", "n": [',
        "19",
        "02",
        ", {",
        '"x":',
        " true",
        '}, ""',
        "]}",
    ]
    fields = lp.open(save(reply([(token, -i / 8, -9) for i, token in enumerate(tokens)]))).fields
    assert fields[["field", "value"]].to_numpy().tolist() == [
        ['a"b', "New York"],
        ["n.0", "1902"],
        ["n.1.x", "true"],
        ["n.2", ""],
    ]
    assert fields.probability.tolist() == pytest.approx(np.exp(-np.array([3 + 4, 6 + 7, 10, 11]) / 8))


@pytest.mark.parametrize("text", ["[1] says so", '{"cut": "of', "42"])
def test_what_is_no_json_has_no_fields(text, save):
    assert lp.open(save(reply([(text, -1, -2)]))).fields is None


def test_score_takes_replies_without_a_model(typed, save):
    save(*(reply([("A", -i / 9, -3)], correct=i < 5) for i in range(9)))
    ran = typed(["score", "replies.jsonl", "--progress"])
    assert ran.err.startswith("Loading replies.jsonl")
    assert pd.read_csv(io.StringIO(ran.out), sep="\t").probability.tolist() == pytest.approx(np.exp(-np.arange(9) / 9))
    ran = typed(["score", "replies.jsonl", "--roc", "correct", "--plot", "roc.png"])
    roc = pd.read_csv(io.StringIO(ran.out), sep="\t").set_index("measure")
    assert roc.auroc.to_dict() == dict.fromkeys(["perplexity", *FIGURES[:1], *FIGURES[2:]], 1)
    assert "tells the labels apart best" in ran.err
    assert typed(["score", "replies.jsonl", "--roc", "correct", "-o", "roc.html"]).status == 0
    assert "tells the labels apart best" in Path("roc.html").read_text()
    save(reply(PIECES), name="more.jsonl")
    assert typed(["score", "*.jsonl", "-o", "all.csv"]).status == 0
    assert pd.read_csv("all.csv").file.map(lambda path: Path(path).stem).tolist() == ["more"] + ["replies"] * 9
    assert typed(["score", "replies.jsonl", "-o", "replies.jsonl"]).status == 2
    for by in ("word", "token"):
        assert typed(["score", "replies.jsonl", "--by", by]).status == 0


def test_replies_are_scored_afresh_only_by_a_named_column(cli, save):
    save(reply(PIECES, question="When was it?"))
    assert "bring their own scores" in cli("score", "replies.jsonl").err
    assert "first text" in cli("score", "replies.jsonl", "-c", "question").err
    with pytest.raises(lp.LogprobeError) as raised:
        lp.read("replies.jsonl")
    assert raised.value.kind == "saved replies"


def test_a_reply_is_not_compared_with_a_model_that_lacks_its_request(causal, cli, save):
    assert "logprobe replay" in cli("compare", "-m", save(reply(PIECES))).err
    with pytest.raises(lp.LogprobeError, match="logprobe replay"):
        lp.compare([lp.open(save(reply(PIECES))), causal])


def plain(model, prompt, ids):
    with torch.no_grad():
        logits = model.module(torch.tensor([prompt + ids], device=model.device)).logits[0, len(prompt) - 1 : -1]
    rows = logits.log_softmax(-1).cpu()
    own = rows[range(len(ids)), ids]
    return own, own - rows.scatter(1, torch.tensor(ids)[:, None], -math.inf).max(1).values


def test_generate_scores_the_ids_that_it_wrote(causal):
    made = lp.generate(causal, ["The keys", "She drank tea"], max_new_tokens=12, temperature=0.7)
    for row in made.texts.itertuples():
        tokens = made.tokens[made.tokens.text_id == row.text_id]
        logprobs, margins = plain(causal, [0, *causal.tokenizer(row.prompt).input_ids], tokens.token_id.tolist())
        assert tokens.logprob.tolist() == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert (len(tokens), math.log(row.probability)) == (
            row.n_tokens,
            pytest.approx(logprobs.sum().item(), abs=1e-3),
        )
        assert row.min_margin == pytest.approx(margins.min().item(), abs=1e-4)
    greedy = lp.generate(causal, "The keys", max_new_tokens=6, temperature=0, bias_scale=-3)
    assert greedy.texts.min_margin[0] > 0  # so the scores are those of the steered model


def test_a_local_model_gives_the_same_columns(causal):
    text = '{"tea": "sea"}'
    scores = lp.score(causal, [text, ""], measures="confidence")
    logprobs, margins = plain(causal, [0], causal.tokenizer(text).input_ids)
    assert scores.tokens.margin.tolist() == pytest.approx(margins.tolist(), abs=1e-4)
    assert math.log(scores.texts.probability[0]) == pytest.approx(logprobs.sum().item(), abs=1e-3)
    assert scores.texts.loc[1, FIGURES].isna().all()
    assert scores.fields.field.tolist() == ["tea"]
    exact = lp.score(causal, text, entropy=True).tokens.entropy_bits
    assert (scores.tokens.entropy_lower_bound_bits < exact).all()


def test_a_corpus_run_keeps_the_columns(causal, save, tmp_path):
    texts = ["The keys are here.", '{"a": 1}']
    lp.score_corpus(causal, save(*({"text": text} for text in texts)), tmp_path / "out", measures="confidence")
    expected = lp.score(causal, texts, measures="confidence").texts
    pd.testing.assert_frame_equal(lp.open(tmp_path / "out").texts[FIGURES], expected[FIGURES], atol=1e-4)


def test_a_generation_that_ends_at_once_has_null_figures(causal, monkeypatch):
    monkeypatch.setattr("logprobe.analyses.bias.generate.generate_rows", lambda *given: [np.empty(0, np.int64)])
    made = lp.generate(causal, "The keys")
    assert made.texts.loc[0, FIGURES].isna().all()
    assert "least sure" not in repr(made)
