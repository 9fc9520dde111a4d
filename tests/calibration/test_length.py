import numpy as np
import pytest

from logprobe import LogprobeError
from logprobe.analyses.calibration.length import fit_by_length, fit_by_position
from logprobe.core.arrays import owners, ranges


def simulated(count, seed):
    """Texts whose i-th token costs 3 + 6 / √i on average, and which differ in difficulty."""
    random = np.random.default_rng(seed)
    n = np.exp(random.uniform(np.log(4), np.log(400), count)).astype(np.int64)
    nats = random.gamma(2, (3 + 6 / np.sqrt(ranges(1, n)) + random.normal(0, 0.3, count)[owners(n)]) / 2)
    return n, nats, np.bincount(owners(n), nats) / n


@pytest.mark.parametrize("by", ["position", "length"])
def test_held_out_texts_of_every_length_get_even_percentiles_and_one_level(by):
    n, nats, mean = simulated(1500, 0)
    curve = fit_by_position(n, nats) if by == "position" else fit_by_length(n, mean)
    n, _, mean = simulated(8000, 1)
    for quarter in np.array_split(np.argsort(n), 4):
        percentile = curve.percentile(n[quarter], mean[quarter])
        assert [(percentile < 10).mean(), (percentile > 90).mean()] == pytest.approx([0.1, 0.1], abs=0.06)
        assert curve.adjusted(n[quarter], mean[quarter]).mean() == pytest.approx(curve.level, abs=0.15)


def test_among_texts_of_one_length_the_order_is_kept_even_far_outside_the_reference():
    curve = fit_by_position(*simulated(40, 0)[:2])
    percentile = curve.percentile(np.full(500, 30), np.linspace(0, 40, 500))
    assert (np.diff(percentile) > 0).all()
    assert 0 < percentile[0] < percentile[-1] < 100


@pytest.mark.parametrize("lengths", [[16], [8, 64]])
def test_a_reference_with_few_lengths_or_no_spread(lengths):
    n = np.resize(lengths, 40)
    curve = fit_by_length(n, 2 + 16 / n)
    assert curve.adjusted(n, 2 + 16 / n) == pytest.approx(curve.level, abs=1e-3)
    assert curve.covers(np.array([4, 16, 100])).tolist() == [False, True, False]
    assert np.isnan(curve.percentile(np.array([0, 16]), np.array([np.nan, 3]))).tolist() == [True, False]


def test_too_few_texts_are_refused():
    with pytest.raises(LogprobeError, match="at least 20 scored texts, and there are 5") as refusal:
        fit_by_length(np.arange(1, 30), np.where(np.arange(29) < 5, 1.0, np.nan))
    assert (refusal.value.kind, refusal.value.count) == ("too little text", 5)
