import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from samples import sentences
from scipy import stats
from wordfreq import zipf_frequency

import logprobe as lp
from logprobe.analyses.studies.reading_times import estimate

WORDS = pd.DataFrame(
    [(item, zone, word) for item, text in enumerate(sentences(12, 14)) for zone, word in enumerate(text.split(), 1)],
    columns=["item", "zone", "word"],
)
WORDS["rt"] = np.random.default_rng(0).normal(300, 20, len(WORDS)) + 5 * WORDS.word.str.len()
GERMAN = "Der alte Mann ging mit seinem Hund durch die Stadt und kaufte auf dem Markt ein paar frische Äpfel für sie"


def scored(model, table=WORDS, group="item", **options):
    return lp.score(model, lp.read(table, column="word", group=group, order="zone"), **options)


def by_statsmodels(rows, lags, bits="surprisal_bits"):
    """The definition, with nothing of ours but the scores."""
    data = rows.assign(n0=rows.word.str.len(), f0=[zipf_frequency(word, "en") for word in rows.word], s0=rows[bits])
    for lag in range(1, lags + 1):
        for name in "nfs":
            data[f"{name}{lag}"] = data.groupby("item")[f"{name}0"].shift(lag)
    data = data.dropna().reset_index(drop=True)
    baseline = "rt ~ " + " + ".join(f"n{lag} * f{lag}" for lag in range(lags + 1))
    full = baseline + "".join(f" + s{lag}" for lag in range(lags + 1))
    gain = 0
    for fold in range(10):
        test = data.index % 10 == fold
        for sign, formula in ((1, full), (-1, baseline)):
            fit = smf.ols(formula, data[~test]).fit()
            gain += sign * stats.norm.logpdf(data.rt[test], fit.predict(data[test]), fit.resid.std(ddof=0)).sum()
    return smf.ols(full, data).fit().params, gain / len(data)


@pytest.mark.parametrize(("lags", "corrected"), [(3, True), (1, False), (0, False)])
def test_the_fit_is_that_of_the_definition(causal, lags, corrected):
    scores = scored(causal, WORDS.sample(frac=1, random_state=0).sort_values("item"), word_boundary=corrected)
    fit = lp.fit_reading_times(scores, times="rt", lags=lags)
    bits = "surprisal_corrected_bits" if corrected else "surprisal_bits"
    coefficients, gain = by_statsmodels(scores.rows.sort_values(["item", "zone"]), lags, bits)
    slopes = coefficients[[f"s{lag}" for lag in range(lags + 1)]]
    row = fit.table.iloc[0]
    assert_allclose(fit.slopes.slope, slopes, rtol=1e-6)
    assert (row.slope, row.delta_loglik) == pytest.approx((slopes.s0, gain))
    assert row.spillover == pytest.approx(slopes[1:].sum(min_count=1), nan_ok=True)
    assert row.n_words == fit.rows.used.sum() == len(WORDS) - 12 * lags


@pytest.mark.parametrize("group", [["reader", "item"]])
def test_copies_of_a_word_change_no_figure(causal, group):
    once = lp.fit_reading_times(scored(causal), times="rt").table
    long = pd.concat([WORDS.assign(reader=reader) for reader in range(4)])
    fit = lp.fit_reading_times(scored(causal, long, group), times="rt")
    pd.testing.assert_frame_equal(fit.table, once.assign(n_rows=4 * once.n_rows), atol=1e-3)
    assert len(fit.rows) == len(long)


def test_intervals_cover_the_slope_when_readers_and_neighbours_are_alike():
    chance = np.random.default_rng(0)
    word = np.repeat(np.arange(200), 5)
    unit = word // 20
    covered = 0
    for _ in range(400):
        bits = chance.normal(size=200)[word] + chance.normal(size=10)[unit]
        times = 2 * bits + 3 * chance.normal(size=200)[word] + chance.normal(size=10)[unit] + chance.normal(size=1000)
        slope, margin = estimate(np.column_stack([np.ones(1000), bits]), times, unit, np.array([[0], [1]]))
        covered += abs(slope[0] - 2) < margin[0]
    assert 0.92 < covered / 400 < 0.99


def test_a_word_without_a_time_is_still_the_word_before_the_next(causal):
    typed = WORDS.rt.astype(str).mask(WORDS.zone == 5, "0").mask(WORDS.zone == 6, "NA").mask(WORDS.zone == 7, ".")
    scores = scored(causal, WORDS.assign(rt=typed))
    with pytest.warns(lp.LogprobeWarning, match="0 in 12 rows"):
        fit = lp.fit_reading_times(scores, times="rt")
    missing = scores.rows.assign(rt=WORDS.rt.mask(WORDS.zone.between(5, 7)))
    assert fit.table.slope[0] == pytest.approx(by_statsmodels(missing, 3, "surprisal_corrected_bits")[0].s0)
    assert (fit.summary["n_zero"], fit.summary["n_without_time"], fit.summary["n_without_lag"]) == (12, 24, 36)
    assert lp.fit_reading_times(scores, times="rt", keep_zeros=True).table.n_rows[0] == fit.table.n_rows[0] + 12


@pytest.mark.filterwarnings("ignore::logprobe.LogprobeWarning")
def test_lags_pass_over_an_empty_region_and_stop_at_a_gap(causal):
    table = WORDS.assign(word=WORDS.word.mask(WORDS.zone == 3, "").mask(WORDS.zone == 4, "the sea")).query("zone != 8")
    scores = lp.score(causal, lp.read(table, column="word", group="item", order="zone", as_typed=True))
    rows = lp.fit_reading_times(scores, times="rt", lags=1).rows.query("item == 0").set_index("zone")
    assert rows.surprisal_lag1[4] == rows.surprisal[2]
    assert rows.length_lag1[5] == 7
    assert rows.index[~rows.used].tolist() == [1, 3, 9]


def test_a_sentence_in_each_row_with_the_time_of_its_critical_word(causal):
    table = pd.DataFrame({"sentence": sentences(60, 6), "at": 4, "rt": WORDS.rt[:60]})
    scores = lp.score(causal, lp.read(table, column="sentence", position="at"))
    rows = lp.fit_reading_times(scores, times="rt", lags=2).rows
    assert_allclose(rows.surprisal, scores.rows.critical_surprisal_corrected_bits)
    assert_allclose(rows.surprisal_lag2, scores.words.query("word_index == 1").surprisal_corrected_bits)
    whole = lp.score(causal, lp.read(table, column="sentence"))
    assert_allclose(
        lp.fit_reading_times(whole, times="rt", lags=0).rows.surprisal, whole.texts.surprisal_corrected_bits
    )
    with pytest.raises(lp.LogprobeError, match="lags=0"):
        lp.fit_reading_times(whole, times="rt")


def test_the_language_is_never_wrong_in_silence(causal):
    scores = scored(causal, WORDS.assign(word=np.resize(GERMAN.split(), len(WORDS)), own=WORDS.zone**0.5))
    right = lp.fit_reading_times(scores, times="rt", language="de-AT")
    assert right.rows.zipf[2] == zipf_frequency("Mann", "de")
    with pytest.warns(lp.LogprobeWarning, match="language=de"):
        assert lp.fit_reading_times(scores, times="rt").table.equals(right.table)
    with pytest.warns(lp.LogprobeWarning, match="'de' better than that for 'nl', which was used"):
        lp.fit_reading_times(scores, times="rt", language="nl")
    with pytest.raises(lp.LogprobeError, match="no list for 'et'"):
        lp.fit_reading_times(scores, times="rt", language="et")
    assert_allclose(lp.fit_reading_times(scores, times="rt", frequency="own").rows.zipf, WORDS.zone**0.5)
    with pytest.raises(lp.LogprobeError, match="0% of the words are common"):
        lp.fit_reading_times(scored(causal, WORDS.assign(word=WORDS.word + "qx")), times="rt")


def test_several_runs_are_fitted_on_the_rows_that_all_have(causal, tmp_path):
    runs = [scored(causal), scored(causal, bos=False, temperature=2)]
    fit = lp.fit_reading_times(runs, times="rt")
    alone = lp.fit_reading_times(runs[1], times="rt").table
    assert fit.table.n_words.tolist() == [alone.n_words[0]] * 2
    assert fit.table.slope[1] == pytest.approx(alone.slope[0])
    assert_allclose(fit.table.versus_first, fit.table.delta_loglik - fit.table.delta_loglik[0], atol=1e-12)
    assert fit.rows.model.value_counts().tolist() == [len(WORDS)] * 2
    by_lag = fit.plot(tmp_path / "fit.png").axes[0]
    assert_allclose(by_lag.containers[1][0].get_ydata().astype(float), fit.slopes.slope[4:])
    with pytest.raises(lp.LogprobeError, match="not of the same rows"):
        lp.fit_reading_times([runs[0], scored(causal, WORDS[:-1])], times="rt")


def test_what_cannot_be_fitted(causal):
    for scores, times, message in [
        (lp.score(causal, "Go on"), "rt", "no table"),
        (scored(causal, WORDS[:20]), "rt", "the fit needs 34"),
        (scored(causal), "word", "row 1 .*not a number"),
        (scored(causal), "time", "no column 'time'"),
        (WORDS, "rt", "what logprobe.score"),
    ]:
        with pytest.raises(lp.LogprobeError, match=message):
            lp.fit_reading_times(scores, times=times)


@pytest.mark.parametrize(("code", "every"), [(-1, 3), (-1, 50), (-999, 4), (9999, 20)])
def test_a_code_for_a_missing_time_is_refused(causal, cli, code, every):
    table = WORDS.assign(rt=WORDS.rt.mask(WORDS.index % every == 2, code))
    with pytest.raises(lp.LogprobeError, match=f"row 3 .*'rt' is {code},"):
        lp.fit_reading_times(scored(causal, table), times="rt")
    assert lp.fit_reading_times(scored(causal, table), times="rt", as_typed=True).summary["n_without_time"] == 0
    table.to_csv("a.csv", index=False)
    assert "line 4 of a.csv" in cli("regress", "a.csv", "-c", "word", "--group", "item", "--times", "rt").err


def test_residual_times_are_fitted(causal):
    raw, centred = (scored(causal, WORDS.assign(rt=WORDS.rt - mean)) for mean in (0, 330))
    assert_allclose(*(lp.fit_reading_times(each, times="rt").table.slope for each in (raw, centred)))


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1])
def test_counts_give_the_fit_of_their_logarithms(causal, scale):
    zipf = np.array([zipf_frequency(word, "en") for word in WORDS.word])
    scores = scored(causal, WORDS.assign(zipf=zipf, count=scale * 10**zipf))
    logged, counted = (lp.fit_reading_times(scores, times="rt", frequency=name) for name in ("zipf", "count"))
    assert_allclose(counted.table.slope, logged.table.slope)
    assert (logged.summary["frequency"], counted.summary["frequency"]) == ("zipf", "log10 of count")


def test_the_verb_goes_from_a_file_or_from_saved_runs(cli, typed, causal, causal_folder, tmp_path):
    WORDS.to_csv("words.csv", index=False)
    scored(causal).save("run")
    expected = lp.fit_reading_times(lp.open("run"), times="rt", lags=1).table
    layout = ["words.csv", "-c", "word", "--group", "item", "--order", "zone"]
    asked = ["--times", "rt", "--lags", 1]
    for ran in (cli("regress", *layout, *asked, "-m", "run", "--plot", "a.svg"), typed(["regress", "run", *asked])):
        assert_allclose(pd.read_csv(io.StringIO(ran.out), sep="\t").slope, expected.slope[0], atol=1e-3)
        assert "ms a bit" in ran.err
    assert (tmp_path / "a.svg").exists()
    ran = typed(["regress", "run", *asked, "--by", "row", "--methods", "methods.txt"])
    assert "zipf_lag1" in ran.out
    assert "Speer, R." in (tmp_path / "methods.txt").read_text()
    assert "no column 'ms'" in typed(["regress", *layout, "--times", "ms", "-m", "no/such-model"]).err
    assert "--word-boundary can't apply" in typed(["regress", "run", *asked, "--word-boundary"]).err


def test_the_verb_never_saves_over_the_run_that_it_reads(typed, causal):
    scored(causal).save("run")
    assert "also an input" in typed(["regress", "run", "--times", "rt", "--save", "run"]).err
    assert isinstance(lp.open("run"), lp.Scores)


def test_a_column_may_be_named_by_a_number(causal):
    scores = scored(causal, WORDS.rename(columns={"rt": 7}))
    assert lp.fit_reading_times(scores, times=7, lags=1).summary["n_without_time"] == 0
