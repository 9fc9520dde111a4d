"""Each measure against its formula on plain transformers."""

import zlib

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.scoring.options import MEASURE_NAMES

TEXTS = [STORY, "The keys are here.", "The keys is here, said the man."]
OF_ONE = ["min_k", "min_k_plus", "zlib", "fast_detect", "uid"]


@pytest.fixture(scope="module")
def other():
    return lp.load(tiny.module("llama", num_key_value_heads=2), tokenizer=tiny.causal_tokenizer(), name="other")


def distributions(model, text, **options):
    ids = oracle.ids_of(model.tokenizer, text)
    return torch.stack(oracle.predictions(model.module, ids, **options)), ids


def by_formula(model, reference, text, share=0.2, **options):
    ours, ids = distributions(model, text, **options)
    theirs, _ = distributions(reference, text, **options)
    read = ours[range(len(ids)), ids]
    mean = (ours.exp() * ours).sum(-1)
    variance = (ours.exp() * ours**2).sum(-1) - mean**2
    k = max(1, int(share * len(ids)))
    ratio = (read - theirs[range(len(ids)), ids]).sum()
    found = {
        "min_k": read.sort().values[:k].mean(),
        "min_k_plus": ((read - mean) / variance.sqrt()).sort().values[:k].mean(),
        "zlib": read.mean() / len(zlib.compress(text.encode())),
        "fast_detect": (read - mean).sum() / variance.sum().sqrt(),
        "binoculars": read.mean() / (theirs.exp() * ours).sum(-1).mean(),
        "log_ratio": ratio,
        "log_ratio_per_byte": ratio / len(text.encode()),
    }
    return {name: value.item() for name, value in found.items()}


@pytest.mark.parametrize("options", [{}, {"window": 16, "stride": 5}, {"temperature": 2.0}])
@pytest.mark.parametrize("measures", [[*OF_ONE, "binoculars", "log_ratio"], [*OF_ONE, "log_ratio"]])
def test_measures_follow_their_formulas(causal, other, options, measures):
    s = lp.score(causal, [*TEXTS, ""], measures=measures, reference=other, **options)
    expected = pd.DataFrame([by_formula(causal, other, text, **options) for text in TEXTS])
    for name in set(expected) & set(s.texts):
        assert_allclose(s.texts[name], [*expected[name], np.nan], rtol=1e-3, atol=1e-4, err_msg=name)
    assert set(measures) <= set(s.texts)
    assert s.texts.uid[0] == pytest.approx(np.var(s.words.surprisal_bits[s.words.text_id == 0]))
    assert s.settings["measures"] == measures


def test_the_share_of_min_k(causal):
    s = lp.score(causal, STORY, measures="min_k", min_k_share=0.5)
    assert s.texts.min_k[0] == pytest.approx(by_formula(causal, causal, STORY, 0.5)["min_k"], rel=1e-4)
    assert s.settings["min_k_share"] == 0.5


def test_a_context_is_no_part_of_a_measure(causal):
    s = lp.score(causal, "are here.", context="The keys", measures=["min_k", "zlib", "ifd"], min_k_share=1)
    mean = s.tokens.logprob.mean()
    assert s.texts.min_k[0] == pytest.approx(mean)
    assert s.texts.zlib[0] == pytest.approx(mean / len(zlib.compress(b"are here.")))
    assert s.texts.ifd[0] == pytest.approx(s.texts.perplexity[0] / lp.score(causal, "are here.").texts.perplexity[0])


def test_a_ratio_across_tokenizers(causal):
    letters = lp.load(tiny.module("gpt2"), tokenizer=tiny.causal_tokenizer(additional_special_tokens=[]))
    letters.tokenizer.add_tokens(["keys are"])
    s = lp.score(causal, TEXTS[1], measures="log_ratio", reference=letters)
    assert s.texts.log_ratio[0] == pytest.approx(s.texts.logprob[0] - lp.score(letters, TEXTS[1]).texts.logprob[0])
    with pytest.raises(lp.LogprobeError, match="binoculars feeds both models the same"):
        lp.score(causal, TEXTS[1], measures="binoculars", reference=letters)


def test_a_masked_model_has_measures_too(masked):
    s = lp.score(masked, "the ferry left at sea", measures=["min_k", "fast_detect"], entropy=True)
    assert s.texts.min_k[0] == pytest.approx(s.tokens.logprob.min())
    assert_allclose(-s.tokens.logprob_mean, s.tokens.entropy_bits * np.log(2))


def test_a_measure_of_ones_own(causal):
    def worst(tokens):
        return tokens.surprisal_bits.max()

    s = lp.score(causal, [*TEXTS, ""], measures=[worst])
    assert_allclose(s.texts.worst, [*s.tokens.groupby("text_id").surprisal_bits.max(), np.nan])
    assert "worst" in set(s.roc(label=[1, 0, 0, 0]).measure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": "mink"}, "measures must be min_k"),
        ({"measures": "log_ratio"}, "needs a second model"),
        ({"reference": "a model"}, "reference is for"),
        ({"measures": "ifd"}, "needs a context"),
        ({"measures": lambda tokens: 1}, "named after its function"),
        ({"measures": "min_k", "min_k_share": 20}, "min_k_share must be"),
    ],
)
def test_what_is_refused(causal, options, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score(causal, TEXTS, **options)


def test_on_the_command_line(cli, causal, causal_folder, tmp_path):
    pd.DataFrame({"text": TEXTS * 2, "by": ["Model", "person"] * 3}).to_csv(tmp_path / "a.csv", index=False)
    ran = cli(
        "score", "a.csv", "-c", "text", "--measures", "min_k,log_ratio", "--reference", causal_folder, "-o", "b.csv"
    )
    assert ran.status == 0, ran.err
    table = pd.read_csv(tmp_path / "b.csv")
    assert_allclose(table.min_k, lp.score(causal, TEXTS * 2, measures="min_k").texts.min_k, rtol=1e-5)
    assert_allclose(table.log_ratio, 0, atol=1e-4)
    asked = ["a.csv", "-c", "text", "--measures", "zlib", "--roc", "by"]
    assert "--positive" in cli("score", *asked).err
    ran = cli("score", *asked, "--positive", "model", "--plot", "roc.png")
    assert ran.out.startswith("measure\tdirection\tauroc")
    assert (tmp_path / "roc.png").stat().st_size > 5000
    assert "--positive" in cli("score", *asked, "-o", "roc.html").err
    assert cli("score", *asked, "--positive", "model", "-o", "roc.html", "--save", "run").status == 0
    for page in ((tmp_path / "roc.html").read_text(), lp.open("run")._repr_html_()):
        assert "No figure clearly tells the labels apart" in page
        assert "tpr_at_5" in page


def test_every_name_has_its_measure_and_column(causal):
    scores = lp.score(causal, ["The keys are here."], context="So", measures=MEASURE_NAMES, reference=causal)
    assert scores.settings["measures"] == list(MEASURE_NAMES)
    columns = [name.replace("confidence", "min_margin") for name in MEASURE_NAMES]  # which has several
    assert scores.texts[columns].notna().all(axis=None)
    assert all(f'"{name}"' in lp.score.__doc__ for name in MEASURE_NAMES)
