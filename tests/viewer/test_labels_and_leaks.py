"""The figures are those of what the page names, and a page gives nothing away."""

import json
import queue
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
import tiny
import tiny_files
from browsing import downloaded, live, opened, settled, shown
from playwright.sync_api import expect

import logprobe as lp
from logprobe.viewer import saved, serve
from logprobe.viewer.app import Guard
from logprobe.viewer.options import ViewerOptions
from logprobe.viewer.serve import app_for

TEXTS = ["She drank tea", "It slept"]
SAID = ["Tea?", "She drank it.", "Dog?", "It slept."]
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, SAID, strict=True)]
CALLS = ['=HYPERLINK("x", "y")', "+cmd|' /C calc'!A0", "@SUM(1+1)", " =sum (A1)", "-1+MAX(2)", "='a.ods'#$S.A1"]
HARMLESS = ["-ing", "@user", "= Title =", "= Title ( film ) =", "- item (one)", "-1.5", "=", "f(x)", "\t"]


@pytest.fixture(scope="module")
def models():
    tokenizer = tiny.causal_tokenizer(chat_template=tiny_files.TEMPLATE)
    return [lp.load(tiny.module(family), tokenizer=tokenizer, name=family) for family in ("gpt2", "llama")]


@pytest.fixture
def serve_saved(serve_app, monkeypatch):
    """Serves a run as a large one is served, piece by piece."""
    monkeypatch.setattr(saved, "_FEW_TOKENS", 0)
    return lambda folder: serve_app(app_for(str(folder), None, ViewerOptions(), Guard("sesame")))


def there_and_back(page):
    page.goto("data:text/html,elsewhere")
    page.go_back()


def test_the_browser_is_opened_without_the_token_in_its_arguments(page, viewer, monkeypatch):
    arguments = queue.Queue()
    monkeypatch.setattr("webbrowser.open", arguments.put)
    address = viewer()[0]
    with serve._opened_in_browser(address):
        given = arguments.get(timeout=60)
        file = Path(urlsplit(given).path)
        assert "sesame" not in given
        assert (file.stat().st_mode | file.parent.stat().st_mode) & 0o077 == 0
        page.goto(given, wait_until="commit")
        settled(page)
        assert page.url == address
    assert not file.exists()


def test_after_back_the_controls_and_the_figures_agree(page, viewer, causal_folder, models, tmp_path):
    models[1].module.save_pretrained(tmp_path)
    models[1].tokenizer.save_pretrained(tmp_path)
    live(page, viewer(models=[str(causal_folder), str(tmp_path)])[0], TEXTS[0], tmp_path)
    page.fill("#temperature", "2")
    page.select_option("#unit", "word")
    there_and_back(page)
    settled(page)
    expect(page.locator("#model")).to_have_value(str(tmp_path))
    expect(page.locator("#temperature")).to_have_value("2")
    expect(page.locator("#input")).to_have_value(TEXTS[0])
    expected = lp.score(models[1], TEXTS[0], temperature=2)
    expect(page.locator("#figures")).to_contain_text(shown(expected.summary["perplexity"]))
    expect(page.locator("#table th").nth(1)).to_have_text(page.input_value("#unit").title())


def test_after_back_a_saved_page_has_no_stale_control(page, models, tmp_path):
    opened(page, lp.compare(models, TEXTS), tmp_path)
    page.fill("#search", "tea")
    page.get_by_label("Filter text", exact=True).fill("tea")
    there_and_back(page)
    expect(page.locator("#listed")).to_have_text("1 of 2 texts")
    assert page.locator("#dataset input").evaluate_all("all => all.map(e => e.value).join('')") == "teatea"
    assert page.locator(":is(input, select, textarea):not([autocomplete=off])").count() == 0


def test_a_run_that_is_saved_again_is_never_mixed_with_the_old(page, models, serve_saved, tmp_path):
    old, new = (lp.score(model, TEXTS) for model in models)
    old.save(tmp_path / "run")
    address = serve_saved(tmp_path / "run")
    page.route("**/api/text*", lambda route: (new.save(tmp_path / "run"), route.continue_()), times=1)
    page.goto(address)
    expect(page.locator("#figures")).to_contain_text(shown(old.texts.perplexity[0]))
    expect(page.locator("#model-name")).to_contain_text("gpt2")

    other = page.context.new_page()
    other.goto(address)
    expect(other.locator("#figures")).to_contain_text(shown(new.texts.perplexity[0]))
    expect(other.locator("#model-name")).to_contain_text("llama")
    page.locator("#texts tbody tr").last.click()
    expect(page.locator("#error")).to_contain_text("saved again")
    expect(page.locator("#figures")).to_contain_text(shown(old.texts.perplexity[0]))


def test_the_end_markers_change_is_its_own(page, models, tmp_path):
    comparison = lp.compare(models, [CHAT], eos=True)
    opened(page, comparison, tmp_path)
    assert page.locator(".token").all_text_contents() == ["She", "drank", "it.", "", "It", "slept.", ""]
    without = lp.compare(models, [CHAT], eos=False).words
    page.locator(".token").nth(2).hover()
    expect(page.locator("#tooltip")).to_contain_text(f"{without.surprisal_bits[2]:.2f} bits for the word")
    page.locator(".token").last.hover()
    expect(page.locator("#tooltip h3")).to_have_text("end of turn")
    expect(page.locator("#tooltip")).to_contain_text(f"{comparison.scores[1].tokens.surprisal_bits.iloc[-1]:.2f} bits")
    table = pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv")).dropna(subset="other_word_delta_bits")
    assert table.word_index.tolist() == comparison.words.word_index.tolist()
    assert table.other_word_delta_bits.tolist() == pytest.approx(list(comparison.words.delta_bits), abs=1e-3)


@pytest.mark.parametrize("form", ["file", "served"])
def test_one_models_last_word_is_shown_without_the_marker(page, models, serve_saved, tmp_path, form):
    scores = lp.score(models[0], TEXTS, eos=True)
    if form == "file":
        opened(page, scores, tmp_path)
    else:
        scores.save(tmp_path / "run")
        page.goto(serve_saved(tmp_path / "run"))
    page.select_option("#unit", "word")
    expect(page.locator("#table tbody td:nth-child(2)")).to_have_text(["She", "drank", "tea", "end of text"])
    costs = [f"{bits:.2f}" for bits in scores.tokens.surprisal_bits[:4]]
    expect(page.locator("#table tbody td:nth-child(5)")).to_have_text(costs)
    expect(page.locator("#texts tbody tr").first).to_contain_text(max(costs, key=float))


def test_downloads_hold_no_path_and_no_token(page, viewer, causal_folder, tmp_path):
    folders = [str(shutil.copytree(causal_folder, tmp_path / name / "final")) for name in ("one", "two")]
    live(page, viewer(models=folders)[0], TEXTS[0])
    page.select_option("#versus", folders[1])
    expect(page.locator("#figures")).to_contain_text("Change with two/final")
    for kind in ("csv", "html"):
        file = downloaded(page, f"#download-{kind}", tmp_path / f"a.{kind}")
        assert [secret for secret in (str(tmp_path), "sesame") if secret in file.read_text()] == []
    page.goto(file.as_uri())
    expect(page.locator("#figures")).to_contain_text("Change with two/final")


def test_a_download_guards_the_cells_that_would_call_something(page, tmp_path):
    content = [{"token": token, "logprob": -1.0, "top_logprobs": []} for token in CALLS + HARMLESS]
    (tmp_path / "reply.json").write_text(json.dumps({"choices": [{"logprobs": {"content": content}}]}))
    opened(page, lp.open(tmp_path / "reply.json"), tmp_path)
    table = pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv"))
    assert table.token.tolist() == [f"'{cell}" for cell in CALLS] + HARMLESS
