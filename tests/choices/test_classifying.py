"""The same choices for every text, their probabilities, and the corrections of those."""

import numpy as np
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose
from samples import sentences
from scipy.special import log_softmax, softmax

import logprobe as lp

LABELS = ["tea", "the sea", "a grey gull"]
TABLE = pd.DataFrame({"text": sentences(40, 3), "label": np.random.default_rng(0).integers(3, size=40)})
TEMPLATE = "{text} It was"


def classify(model, table=TABLE, **options):
    return lp.choose(model, lp.read(table, context_template=TEMPLATE), choices=LABELS, pmi=False, **options)


def matrix(result, name="probability"):
    return result.choices[name].to_numpy().reshape(-1, len(LABELS))


def test_probabilities_and_their_figures(causal):
    result = classify(causal)
    contexts = [TEMPLATE.format(text=text) for text in TABLE.text for _ in LABELS]
    totals = lp.score(causal, LABELS * 40, context=contexts, bos=False).texts.logprob.to_numpy()
    assert_allclose(matrix(result), softmax(totals.reshape(40, 3), 1), atol=1e-4)
    p = matrix(result)
    confidence, is_right = p.max(1), p.argmax(1) == TABLE.label.to_numpy()
    order = confidence.argsort()
    expected = {
        "brier": ((p - np.eye(3)[TABLE.label]) ** 2).sum(1).mean(),
        "ece": sum(len(i) * abs(confidence[i].mean() - is_right[i].mean()) for i in np.array_split(order, 15)) / 40,
        "accuracy_surest": is_right[order[20:]].mean(),
        "answer_probability": p[range(40), TABLE.label].mean(),
    }
    assert {name: result.summary[name] for name in expected} == pytest.approx(expected)
    assert_allclose(result.table.probability, confidence)


def test_every_way_to_give_texts_and_labels(causal, cli):
    few = TABLE[:4]
    expected = classify(causal, few, answer_is="index").choices
    words = few.assign(label=[LABELS[label].replace(" ", "_") for label in few.label])
    codes = dict(zip("xyz", LABELS, strict=True))
    for result in (
        classify(causal, words),
        lp.choose(causal, list(few.text), choices=codes, context=TEMPLATE, answer=["xyz"[i] for i in few.label]),
    ):
        assert_allclose(result.choices.probability, expected.probability, atol=1e-4)
        assert result.choices.is_answer.tolist() == expected.is_answer.tolist()
    flags = ["--choices", ",".join(LABELS), "--context-template", TEMPLATE, "--by", "choice", "-o", "a.csv"]
    for given in (["-t", few.text[0]], ["-", "--split", "line"]):
        assert cli("choose", *given, *flags, stdin=few.text[0].encode() + b"\n").status == 0
        assert_allclose(pd.read_csv("a.csv").probability, expected.probability[:3], atol=1e-4)


def test_a_text_is_run_once_for_all_labels():
    module, n_fed = tiny.module("gpt2"), []
    module.transformer.wte.register_forward_pre_hook(lambda _, given: n_fed.append(given[0].numel()))
    model = lp.load(module, tokenizer=tiny.causal_tokenizer())
    text = sentences(1, 40)[0]
    for _ in range(2):  # the first call also tries the model out
        n_fed.clear()
        lp.choose(model, text, choices=LABELS, pmi=False)
    assert 0 < sum(n_fed) < 1.5 * len(model.tokenizer.encode(text))


def test_the_prior_is_each_labels_mean_over_distinct_texts(causal):
    plain = log_softmax(matrix(classify(causal), "logprob"), 1)
    result = classify(causal, pd.concat([TABLE, TABLE[:9]]), remove_prior=True)
    assert_allclose(matrix(result)[:40], softmax(plain - plain.mean(0), 1), atol=1e-4)
    assert result.table.chosen.tolist() == list(matrix(result).argmax(1))


def test_rotations_give_each_choice_every_letter(causal):
    rows = [{"question": "Who left?", "choices": LABELS}, {"question": "Who sat?\nSay:", "choices": ["I", "we"]}]
    result = lp.choose(causal, lp.read(rows), rotate=True)
    listings = ["tea\nB. the sea\nC. a grey gull", "a grey gull\nB. tea\nC. the sea", "the sea\nB. a grey gull\nC. tea"]
    contexts = [f"Who left?\nA. {each}\nAnswer:" for each in listings]
    contexts += ["Who sat?\nA. we\nB. I\nSay:", "Who sat?\nA. I\nB. we\nSay:"]
    letters = lp.score(causal, list("ABCAB"), context=contexts, bos=False).texts.logprob
    assert_allclose(result.choices.logprob[[0, 4]], [letters[:3].mean(), letters[3:].mean()], atol=1e-4)
    assert result.choices.choice_text.tolist() == [*LABELS, "I", "we"]


def test_a_rotated_question_is_never_its_own_example(causal):
    texts = lp.read([{"question": "Who left?", "choices": LABELS, "answer": "A"}])
    assert lp.choose(causal, texts, examples=texts, rotate=True).settings["shots"] == 0


def test_a_temperature_is_judged_on_answers_that_it_has_not_seen(causal):
    scores = matrix(classify(causal), "logprob")
    label = np.array([np.random.default_rng(i).choice(3, p=p) for i, p in enumerate(softmax(scores / 9, 1))])
    result = classify(causal, TABLE.assign(label=[*label[:30], *[None] * 10]), fit_temperature=True)

    def best(rows):
        grid = np.geomspace(0.01, 1000, 20_000)
        return grid[
            log_softmax(scores[rows] / grid[:, None, None], 2)[:, range(len(rows)), label[rows]].sum(1).argmax()
        ]

    answered = np.arange(30)
    of_folds = [best(answered[answered % 5 != fold]) for fold in range(5)]
    assert result.settings["fitted_temperature"] == pytest.approx(best(answered), rel=0.01)
    assert_allclose(matrix(result), softmax(scores / np.c_[of_folds * 6 + [best(answered)] * 10], 1), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"choices": ["a"]}, "bad value"),
        ({"choices": ["a", "a "]}, "bad value"),
        ({"choices": ["a", "b", ""]}, "bad value"),
        ({"choices": list(map(str, range(27))), "rotate": True}, "too many choices"),
        ({"choices": LABELS, "remove_prior": True}, "too few questions"),
        ({"choices": LABELS, "fit_temperature": True}, "too few questions"),
        ({"remove_prior": True}, "conflicting options"),
    ],
)
def test_refusals_come_before_the_model(options, kind):
    with pytest.raises(lp.LogprobeError) as refusal:
        lp.choose("no/model", ["It is."] if "choices" in options else [["a", "b"], ["c", "d"]], **options)
    assert refusal.value.kind == kind


def test_letters_must_rotate_if_the_answer_is_always_the_first(causal):
    texts = lp.read([{"question": text, "choices": {text[:5]: 1, "no": 0}} for text in TABLE.text[:15]])
    with pytest.raises(lp.LogprobeError, match="same letter"):
        lp.choose(causal, texts, letters=True)
    assert lp.choose(causal, texts, rotate=True).summary["n_questions"] == 15
