import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu, norm

import logprobe as lp
from logprobe.results.roc import roc_table


def figures(positives, negatives):
    return roc_table({"mine": (np.asarray(positives, float), np.asarray(negatives, float))}).iloc[0]


def test_the_area_is_mann_and_whitneys_with_ties():
    random = np.random.default_rng(0)
    positives, negatives = random.integers(2, 9, 60), random.integers(0, 7, 45)
    assert figures(positives, negatives).auroc == pytest.approx(mannwhitneyu(positives, negatives).statistic / 60 / 45)


def test_rates_never_pass_their_share_of_false_positives():
    row = figures([200, 98.5, 97.5, 94.5, 93.5], range(100))
    assert (row.tpr_at_1, row.tpr_at_5) == (0.4, 0.8)
    assert figures([1, 1], [1] * 100).tpr_at_5 == 0


def test_the_interval_covers_the_true_area():
    random = np.random.default_rng(0)
    rows = [figures(random.normal(1.5, 1, 40), random.normal(0, 1, 40)) for _ in range(300)]
    true = norm.cdf(1.5 / np.sqrt(2))
    assert 0.92 < np.mean([row.ci_low < true < row.ci_high for row in rows]) < 0.98


def test_a_perfect_split_of_few_texts_is_not_certain():
    row = figures([3, 4, 5], [0, 1, 2])
    assert (row.auroc, row.ci_high) == (1, 1)
    assert row.ci_low < 0.5


def test_labels_and_directions(causal, tmp_path):
    texts = ["the the the the", "The keys are here.", "zq xv", "She drank tea.", "Qqq"]
    perplexity = lp.score(causal, texts).texts.perplexity
    table = pd.DataFrame({"text": texts, "is_machine": np.where(perplexity < perplexity.median(), "TRUE", "false")})
    s = lp.score(causal, lp.read(table, column="text"), measures=["min_k", "uid"])
    s.save(tmp_path / "run")
    roc = lp.open(tmp_path / "run").roc(label="is_machine").set_index("measure")
    assert roc.direction.to_dict() == {"perplexity": "lower", "min_k": "higher", "uid": "lower"}
    assert roc.auroc["perplexity"] == 1
    assert s.roc(label="is_machine", positive=False).auroc[0] == 0
    with pytest.warns(lp.LogprobeWarning, match="without a label"):
        assert s.roc(label=[1, None, 0, 0, 1]).n_negative[0] == 2
    with pytest.raises(lp.LogprobeError, match="both kinds"):
        s.roc(label=[1] * 5)
