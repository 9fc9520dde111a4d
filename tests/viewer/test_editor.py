"""The live editor offers what works with the model, and says whose figures it shows."""

import json

import pandas as pd
import pytest
import tiny
import tiny_files
from browsing import GRAY, colours, downloaded, live, settled, shown
from playwright.sync_api import expect

import logprobe as lp
from logprobe.viewer.downloads import kind_of
from logprobe.viewer.options import ViewerOptions


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    tiny.module("llama").save_pretrained(folder)
    tiny.causal_tokenizer().save_pretrained(folder)
    return str(folder)


def rivals(page):
    return page.locator("#versus option:enabled").all_text_contents()[1:]


def test_a_masked_models_alternative_keeps_the_texts_spacing(page, viewer, masked_folder):
    def offer_only(route):
        events = list(map(json.loads, route.fetch().text().splitlines()))
        for event in (each for each in events if each["event"] == "scores"):
            event["top_tokens"] = [[" tea", " .", "house", " [", " a"]] * len(event["index"])
        route.fulfill(body="".join(json.dumps(event) + "\n" for event in events))

    page.route("**/api/score", offer_only)
    page.goto(viewer(models=[str(masked_folder)], mask_probability=1)[0])

    def scored(text):
        expect(page.locator("#text")).to_have_text(text)
        settled(page)

    for text, token, key, expected in [
        ('she "left" at', 2, "1", 'she "tea" at'),
        ("she [left] at", 2, "1", "she [tea] at"),
        ("she'left", 2, "1", "she'tea"),
        ("she left at", 1, "1", "she tea at"),
        ("she left at", 1, "2", "she. at"),
        ("light left", 1, "3", "lighthouse"),
        ("she,left", 1, "1", "she tea left"),
    ]:
        page.fill("#input", text)
        scored(text)
        page.locator(".token").nth(token).click()
        page.keyboard.press(key)
        assert page.input_value("#input") == expected
        scored(expected)


def test_each_default_model_has_another_of_its_kind():
    kinds = list(map(kind_of, ViewerOptions().models))
    assert kinds.count("causal") == kinds.count("masked") == 2


def test_only_models_that_can_be_compared_are_offered(page, viewer, causal_folder, masked_folder, other_folder):
    live(page, viewer(models=[str(causal_folder), str(masked_folder), other_folder], shared=True)[0], "the tea")
    assert rivals(page) == [other_folder]
    page.select_option("#versus", other_folder)
    expect(page.locator("#figures")).to_contain_text("Change with")
    page.select_option("#model", str(masked_folder))
    expect(page.locator("#figures")).to_contain_text("Pseudo-perplexity")
    expect(page.locator("#versus")).to_be_hidden()
    expect(page.locator("#error")).to_be_hidden()


def test_a_comparison_says_whose_bias_is_scaled_and_one_that_fails_leaves_colours(
    page, viewer, causal_folder, other_folder, tmp_path
):
    live(page, viewer()[0], tiny.STORY)
    expect(page.locator("#legend")).to_contain_text("Surprisal, bits")
    plain = colours(page)
    page.select_option("#versus", label="Another model…")
    page.fill("#other-versus", str(tmp_path))
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("config.json")
    assert colours(page) == plain
    copy = downloaded(page, "#download-html", tmp_path / "a.html")

    page.fill("#other-versus", other_folder)
    page.keyboard.press("Enter")
    expect(page.locator("#versus")).to_have_value(other_folder)
    page.fill("#bias", "0.5")
    page.fill("#temperature", "2")
    expect(page.locator("#status")).to_have_text("Scoring…")
    settled(page)
    steered = f"{causal_folder.name} (bias_scale 0.5)"
    expect(page.locator("#figures dt").first).to_have_text(steered)
    expect(page.locator("#notes")).to_contain_text(steered)
    first = pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv")).iloc[0]
    assert first[["model", "temperature", "bias", "bias_scale"]].tolist() == [steered, 2, "norm", 0.5]

    page.goto(copy.as_uri())
    assert colours(page) == plain
    assert GRAY not in plain


@pytest.mark.needs("kenlm")
def test_controls_that_dont_apply_go_and_come_back(page, viewer, causal_folder, tmp_path):
    ngrams = str(tiny_files.write_arpa(tmp_path / "a.arpa", [tiny.STORY.split()]))
    live(page, viewer(models=[str(causal_folder), ngrams], shared=True)[0], "She drank tea")
    expect(page.locator("#examples option:disabled")).to_have_text("Masking at 0.2 and at 0.8")
    page.fill("#temperature", "2")
    page.fill("#bias", "0.5")
    page.select_option("#model", ngrams)
    expect(page.locator("#figures")).to_contain_text(shown(lp.score(ngrams, "She drank tea").summary["perplexity"]))
    for control in ("#temperature", "#bias", "#continue", "#error"):
        expect(page.locator(control)).to_be_hidden()
    page.select_option("#model", str(causal_folder))
    expect(page.locator("#notes")).to_contain_text("scaled by 0.5")
    expect(page.locator("#temperature")).to_be_visible()
