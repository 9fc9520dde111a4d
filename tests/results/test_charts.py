import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import logprobe as lp

TABLE = pd.DataFrame(
    {
        "kind": list("aaabbb"),
        "region": "theirs",
        "sentence": ["The*keys", "The*dog", "The*sea", "Go*on", "Go*out", "Go*past"],
    }
)


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_surprisal_along_a_sentence(causal, tmp_path, suffix, magic):
    scores = lp.score(causal, ["Go", r"costs $\notacommand$ <b>"])
    axes = scores.plot(tmp_path / f"a.{suffix}", text_id=1).axes[0]
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(magic)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["costs", r"$\notacommand$", "<b>"]
    assert_allclose(axes.lines[0].get_ydata(), scores.words.surprisal_bits[1:])


def test_region_means_by_condition_with_t_intervals(causal):
    scores = lp.score(causal, lp.read(TABLE, column="sentence", region_marker="*"))
    figure = scores.plot_regions(condition="kind")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "b"]
    bits = scores.regions.query("kind == 'b' and lp_region == 2").surprisal_corrected_bits
    line, _, (bars,) = figure.axes[0].containers[1]
    assert line.get_ydata()[1] == pytest.approx(bits.mean())
    assert_allclose(bars.get_segments()[1][:, 1], stats.ttest_1samp(bits, 0).confidence_interval())


def test_effects_are_paired_by_item_in_either_layout(causal):
    wide = TABLE.assign(item=range(6), other="Now " + TABLE.sentence)
    long = wide.melt(["kind", "item"], ["sentence", "other"], "version", "text").sort_values("item", kind="stable")
    pieces = long.assign(text=long.text.str.split("*")).explode("text")
    scores = lp.score(causal, lp.read(wide, column=["sentence", "other"], region_marker="*"))
    found = scores.effects(condition="kind")
    bits = scores.regions.query("kind == 'b' and lp_region == 2").groupby("column").surprisal_corrected_bits.agg(list)
    test = stats.ttest_rel(bits["other"], bits["sentence"])
    assert found.iloc[-1].tolist()[:5] == ["b", "other", "sentence", 2, 3]
    assert_allclose(found.iloc[-1].tolist()[-2:], test.confidence_interval())
    grouped = lp.score(causal, lp.read(pieces, column="text", group=["item", "version"]))
    pd.testing.assert_frame_equal(grouped.effects(condition=["kind", "version"]), found, atol=1e-4, check_dtype=False)

    figure = scores.plot_regions(condition="kind")
    assert [axes.get_title() for axes in figure.axes] == ["a", "b", "", ""]
    assert_allclose(figure.axes[3].containers[0][0].get_ydata().astype(float), found.delta_bits[2:])
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(lp.LogprobeError, match="No item has scores in two conditions"):
        grouped.effects(condition="kind")


def test_the_plots_show_the_word_boundary_correction_if_it_was_asked_for(causal):
    scores = lp.score(causal, lp.read(TABLE[:2], column="sentence", region_marker="*"), word_boundary=True)
    words, regions = scores.plot().axes[0], scores.plot_regions().axes[0]
    assert_allclose(words.lines[0].get_ydata(), scores.words.surprisal_corrected_bits[:2])
    means = scores.regions.groupby("lp_region").surprisal_corrected_bits.mean()
    assert_allclose(regions.containers[0][0].get_ydata().astype(float), means)
    assert "corrected" in regions.get_ylabel()


def test_what_cannot_be_plotted(causal):
    with pytest.raises(lp.LogprobeError, match="no regions"):
        lp.score(causal, "Go").plot_regions()
    with pytest.raises(lp.LogprobeError, match="no words"):
        lp.score(causal, "Go").plot(text_id=3)
