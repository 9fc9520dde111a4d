"""A back end in NumPy alone serves every feature that needs no more than it gives."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.engine.identity import Identity
from logprobe.engine.protocol import Backend, backend_of
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.viewer.analysis import Analysis
from logprobe.viewer.options import ScoreRequest

TOKENIZER = tiny.causal_tokenizer()
TEXTS = ["The keys are here.", "The keys is here.", tiny.STORY]


@dataclass(frozen=True, kw_only=True)
class Bigrams(Backend):
    logprobs: np.ndarray  # [token, next token]

    def run(self, plan, wanted, report):
        last = plan.pool[plan.starts[plan.reads.row] + plan.reads.column]
        return {"logprob": self.logprobs[last, plan.reads.target]}

    def identity(self, afresh=False):
        return Identity(str(self.logprobs.sum()), self.vocabulary.digest)


def table(seed):
    return np.log(np.random.default_rng(seed).dirichlet(np.ones(len(TOKENIZER)), len(TOKENIZER)))


def bigrams(seed=0):
    vocabulary = Vocabulary(TOKENIZER)
    return lp.Model(
        Bigrams(name=f"bigrams {seed}", vocabulary=vocabulary, n_logits=vocabulary.size, logprobs=table(seed))
    )


def by_hand(text, seed=0):
    ids = [TOKENIZER.bos_token_id, *TOKENIZER(text).input_ids]
    return table(seed)[ids[:-1], ids[1:]].sum()


def test_texts_words_and_windows():
    s = lp.score(bigrams(), [*TEXTS, ""], window=8, jacobian=True)
    assert_allclose(s.texts.logprob, [*map(by_hand, TEXTS), np.nan])
    assert_allclose(s.words.groupby("text_id").logprob.sum(), s.texts.logprob[:3])
    assert s.settings["engine"] == "Bigrams"


def test_pairs_candidates_and_comparisons():
    assert lp.pairs(bigrams(), *TEXTS[:2]).table.difference[0] == pytest.approx(by_hand(TEXTS[0]) - by_hand(TEXTS[1]))
    weighed = lp.predict(bigrams(), "The keys", candidates=["are"])
    assert weighed.logprob[0] == pytest.approx(by_hand("The keys are") - by_hand("The keys"))
    with pytest.warns(lp.LogprobeWarning, match="gets no KL: their engines"):
        comparison = lp.compare([bigrams(0), bigrams(1)], TEXTS)
    assert comparison.scores[1].summary["logprob"] == pytest.approx(sum(by_hand(text, 1) for text in TEXTS))


def test_a_corpus_and_its_resuming(tmp_path):
    pd.DataFrame({"text": TEXTS}).to_csv(tmp_path / "a.csv")
    lp.score_corpus(bigrams(), tmp_path / "a.csv", tmp_path / "out")
    assert_allclose(pd.read_parquet(tmp_path / "out").logprob, list(map(by_hand, TEXTS)))
    with pytest.raises(lp.LogprobeError, match="the model was bigrams 0 and is now bigrams 1"):
        lp.score_corpus(bigrams(1), tmp_path / "a.csv", tmp_path / "out")


def test_the_viewer():
    analysis = Analysis(backend_of(bigrams()), TEXTS[0], temperature=1.0, bias_scale=1.0)
    *_, summary = analysis.events(ScoreRequest(text=TEXTS[0]), 0.15)
    assert summary["logprob"] == pytest.approx(by_hand(TEXTS[0]))


@pytest.mark.parametrize(
    ("option", "ask"),
    [
        ("entropy", lambda model: lp.score(model, "Go", entropy=True)),
        ("rank", lambda model: lp.score(model, "Go", rank=True)),
        ("top_k", lambda model: lp.score(model, "Go", top_k=2)),
        ("temperature", lambda model: lp.pairs(model, "Go", "Went", temperature=2)),
        ("word_boundary", lambda model: lp.score(model, "Go", word_boundary=True)),
        ("bias_scale", lambda model: lp.score(model, "Go", bias_scale=0)),
        ("k", lambda model: lp.predict(model, "Go")),
        ("fit_temperature", lambda model: lp.fit_temperature(model, TEXTS)),
        ("head_bias", lambda model: lp.head_bias(model, TEXTS)),
        ("generate", lambda model: lp.generate(model, "Go")),
        ("audit", lp.audit),
    ],
)
def test_asking_for_more_names_the_option(option, ask):
    with pytest.raises(lp.LogprobeError, match=f"^{option} needs .*, and bigrams 0 gives only"):
        ask(bigrams())


def test_the_pipeline_and_its_features_import_no_torch():
    names = "score pairs predict compare fit_length fit_temperature score_corpus load"
    script = f"import logprobe, sys; [getattr(logprobe, n) for n in {names.split()}]; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
