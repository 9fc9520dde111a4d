"""Saved scores on a table of texts: in a file, and served."""

import json

import pandas as pd
import pytest
import tiny
import tiny_files
from browsing import downloaded, opened, shown
from playwright.sync_api import expect
from samples import sentences

import logprobe as lp
from logprobe.results import page as pages
from logprobe.viewer import saved
from logprobe.viewer.app import Guard
from logprobe.viewer.options import ViewerOptions
from logprobe.viewer.serve import app_for

TABLE = pd.DataFrame({"id": [f"<b>{i}" for i in range(250)], "kind": ["odd", "plain"] * 125, "text": sentences(250, 4)})


@pytest.fixture(scope="module")
def scores(causal):
    return lp.score(causal, lp.read(TABLE), measures="min_k", context="So")


def column(page, name):
    names = page.locator("#texts thead tr:first-child > *").all_text_contents()
    return page.locator(f"#texts tbody td:nth-child({names.index(name) + 1})")


@pytest.mark.parametrize("form", ["file", "served", "downloaded"])
def test_a_table_is_sorted_filtered_searched_and_leads_to_each_text(
    page, scores, serve_app, monkeypatch, tmp_path, form
):
    if form == "file":
        opened(page, scores, tmp_path)
    else:
        monkeypatch.setattr(saved, "_FEW_TOKENS", 0)
        scores.save(tmp_path / "run")
        page.goto(serve_app(app_for(str(tmp_path / "run"), None, ViewerOptions(), Guard("sesame"))))
    if form == "downloaded":
        page.goto(downloaded(page, "#download-html", tmp_path / "a.html").as_uri())
    rows = scores.rows
    expect(page.locator("#listed")).to_have_text("250 texts")
    expect(column(page, "id")).to_have_count(60)
    page.locator("#listing").evaluate("list => (list.scrollTop = list.scrollHeight)")
    expect(column(page, "id")).to_have_count(120)

    page.locator("#texts").get_by_role("button", name="min_k").click()
    expect(column(page, "id").first).to_have_text(rows.id[rows.min_k.idxmax()])
    page.get_by_label("Filter kind").select_option("odd")
    page.fill("#search", "GULLS")
    matching = rows[(rows.kind == "odd") & rows.text.str.contains("gulls")].sort_values("min_k", ascending=False)
    expect(column(page, "id")).to_have_text(list(matching.id))
    counts = [
        int(title.split()[0]) for title in page.locator("#bars button").evaluate_all("all => all.map(e => e.title)")
    ]
    assert sum(counts) == len(matching)

    column(page, "id").first.click()
    expect(page.locator("#place")).to_contain_text(f"Row {matching.index[0] + 1}")
    expect(page.locator("#text")).to_have_text(f"So {matching.text.iloc[0]}")
    expect(page.locator("#text .context")).to_have_text("So")
    expect(page.locator("#figures")).to_contain_text(shown(matching.perplexity.iloc[0]))
    hardest = scores.words.loc[scores.words.surprisal_bits.idxmax()]
    page.get_by_role("button", name="Most surprising word").click()
    expect(page.locator("#place")).to_contain_text(f"Row {hardest.text_id + 1}")
    expect(page.locator("#tooltip")).to_contain_text(f"{hardest.surprisal_bits:.2f} bits")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_conversation_shows_as_turns(page, causal, tmp_path):
    model = lp.load(causal.module, tokenizer=tiny.causal_tokenizer(chat_template=tiny_files.TEMPLATE))
    said = ["Tea?", "She drank it.", "Dog?", "It slept."]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, said, strict=True)]
    opened(page, lp.score(model, chat), tmp_path)
    expect(page.locator("#text .context")).to_contain_text(["Tea?", "Dog?"])
    assert "".join(page.locator(".token").all_text_contents()) == "She drank it.It slept."


def test_corrected_words_are_shown_and_labelled(page, causal, tmp_path):
    scores = lp.score(causal, "She drank tea", word_boundary=True)
    opened(page, scores, tmp_path)
    page.locator(".token").nth(1).hover()
    expect(page.locator("#tooltip")).to_contain_text(
        f"Corrected surprisal: {scores.words.surprisal_corrected_bits[1]:.2f}"
    )


def test_a_comparison_has_both_models_everywhere(page, causal, tmp_path):
    other = lp.load(tiny.module("llama"), tokenizer=causal.tokenizer, name="tuned")
    comparison = lp.compare([causal, other], lp.read(TABLE[:30]))
    opened(page, comparison, tmp_path)
    for value in comparison.models.bits_per_byte:
        expect(page.locator("#overview")).to_contain_text(f"{value:.3f}")
    expect(column(page, "bits per byte: tuned").first).to_have_text(f"{comparison.texts.bits_per_byte[0]:.3f}")
    table = pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv"))
    assert table.other_word_delta_bits.dropna().tolist() == pytest.approx(list(comparison.words.delta_bits), abs=1e-3)


def test_a_page_has_a_limit_and_says_so(page, causal, monkeypatch, tmp_path):
    monkeypatch.setattr(pages, "MOST_TOKENS", 20)
    with pytest.warns(lp.LogprobeWarning, match="only the beginning"):
        opened(page, lp.score(causal, tiny.STORY), tmp_path)
    expect(page.locator("#figures")).to_contain_text("Partial perplexity")


def test_what_view_makes_of_a_file(page, scores, serve_app, tmp_path):
    scores.export(tmp_path / "a.csv")
    scores.to_html(tmp_path / "a.html")
    TABLE.assign(more=TABLE.text).rename(columns={"text": "first"}).to_csv(tmp_path / "b.csv")
    for name, advice in {"a.csv": "--save run", "a.html": "in a browser", "b.csv": "logprobe score"}.items():
        with pytest.raises(lp.LogprobeError, match=advice):
            app_for(str(tmp_path / name), None, ViewerOptions(), Guard("sesame"))
    content = [{"token": token, "logprob": -1.0, "top_logprobs": []} for token in ("A", " fox")]
    (tmp_path / "reply.json").write_text(json.dumps({"choices": [{"logprobs": {"content": content}}]}))
    page.goto(serve_app(app_for(str(tmp_path / "reply.json"), None, ViewerOptions(), Guard("sesame"))))
    expect(page.locator(".token")).to_have_text(["A", " fox"])
