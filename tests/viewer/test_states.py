"""No figure is other than it seems, and no control loses the user's text."""

import pandas as pd
import pytest
import tiny
import tiny_files
import transformers
from browsing import analysed, colours, downloaded, live, opened, settled, shown
from playwright.sync_api import expect

import logprobe as lp
from logprobe.viewer.options import read_options

EIGHT = "the ferry left at sea and she left"


def altered(page, route, change):
    """Pass the server's lines through `change`."""

    def answer(request):
        request.fulfill(body="".join(change(request.fetch().text().splitlines(keepends=True))))

    page.route(f"**/api/{route}", answer)


def test_a_run_that_stops_is_partial_everywhere(page, viewer, tmp_path):
    live(page, viewer()[0], "tea")
    altered(page, "score", lambda lines: lines[: 1 + next(i for i, line in enumerate(lines) if '"scores"' in line)])
    page.fill("#input", tiny.STORY * 5)
    expect(page.locator("#error")).to_contain_text("doesn't answer")
    expect(page.locator("#figures")).to_contain_text("Partial perplexity")
    expect(page.locator("#figures")).to_contain_text("64 of ")
    assert pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv")).partial[0].startswith("only 64 of")
    page.goto(downloaded(page, "#download-html", tmp_path / "a.html").as_uri())
    expect(page.locator("#figures")).to_contain_text("Partial perplexity")


def test_old_figures_go_when_a_request_fails(page, viewer, tmp_path):
    live(page, viewer(max_characters=300)[0], "tea")
    page.fill("#input", "a" * 301)
    expect(page.locator("#result")).to_be_hidden()
    expect(page.locator("#downloads")).to_be_hidden()
    page.fill("#input", "tea")
    settled(page)
    page.select_option("#model", label="Another model…")
    expect(page.locator("#status")).to_contain_text("Type a hub name")
    page.click("#continue")
    expect(page.locator("#error")).to_contain_text("Type a hub name")
    page.fill("#other-model", str(tmp_path))
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("config.json")
    expect(page.locator("#result")).to_be_hidden()
    assert str(tmp_path) not in page.locator("#model option, #versus option").all_text_contents()


def test_a_word_has_its_own_alternatives_and_keeps_its_comma(page, viewer, causal):
    text = "She left\ntea, and"
    live(page, viewer()[0], text)
    page.select_option("#unit", "word")
    tokens = lp.score(causal, text, entropy=True).tokens
    page.locator(".token", has_text="tea").click()
    expect(page.locator("#tooltip")).to_contain_text(
        f"Entropy: {tokens.entropy_bits[tokens.start == 9].item():.2f} bits"
    )
    alternative = page.locator(".alternative:enabled").first
    label = alternative.locator("bdi").text_content().replace("·", "")
    alternative.click()
    expect(page.locator("#input")).to_have_value(f"She left\n{label}, and")


def test_the_end_of_text_ends_it_and_the_pointer_can_reach_it(page, viewer):
    def with_end(lines):
        return [line.replace('"top_tokens": [[', '"top_tokens": [["</s>", ') for line in lines]

    altered(page, "score", lambda lines: with_end([line.replace('":[[', '": [[') for line in lines]))
    live(page, viewer()[0], "She drank")
    page.locator(".token").first.hover()
    box = page.locator(".alternative", has_text="end of text").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 5, steps=8)
    page.wait_for_timeout(400)
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#input")).to_have_value("")
    expect(page.locator("#status")).to_contain_text("Type or paste")


def test_continuations_stay_underlined_and_can_be_undone(page, viewer, tmp_path):
    replies = iter(["tea", " and", ""])
    altered(page, "generate", lambda _: [f'{{"event": "continuation", "text": "{next(replies)}"}}\n'])
    live(page, viewer()[0], "She drank\n  ")
    for text in ("tea", "tea and"):
        page.click("#continue")
        expect(page.locator("#input")).to_have_value(f"She drank\n  {text}")
        settled(page)
    page.click("#continue")
    expect(page.locator("#stopped")).to_be_visible()
    settled(page)
    assert "".join(page.locator(".written").all_text_contents()).strip() == "tea and"
    page.select_option("#metric", "rank")
    before = colours(page)
    copy = downloaded(page, "#download-html", tmp_path / "a.html")

    page.select_option("#examples", index=1)
    page.reload()
    for _ in range(3):
        page.click("#undo")
    expect(page.locator("#input")).to_have_value("She drank\n  ")
    page.goto(copy.as_uri())
    expect(page.locator(".written").first).to_be_visible()
    assert colours(page) == before


def test_two_models_live(page, viewer, causal_folder, tmp_path):
    tiny.module("llama").save_pretrained(tmp_path / "other")
    tiny.causal_tokenizer().save_pretrained(tmp_path / "other")
    models = [str(causal_folder), str(tmp_path / "other")]
    live(page, viewer(models=models)[0], tiny.STORY)
    page.select_option("#versus", models[1])
    for value in lp.compare(models, tiny.STORY).models.bits_per_byte:
        expect(page.locator("#figures")).to_contain_text(f"{value:.3f}")
    page.select_option("#metric", "surprisal")
    page.fill("#input", "tea")
    expect(page.locator("#text")).to_have_text("tea")
    settled(page)
    expect(page.locator("#metric")).to_have_value("surprisal")


def test_panels_agree_with_the_summary(page, viewer, masked_folder):
    live(page, viewer(gray=(20, 20, 20))[0], EIGHT, masked_folder)
    assert "rgb(255, 255, 255)" in page.locator(".token").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
    live(page, viewer()[0], EIGHT, masked_folder)
    page.check("#compare")
    page.fill("#compared", "20%, 80%")
    page.keyboard.press("Enter")
    expect(page.locator("#notes")).to_contain_text("7/8 tokens")
    settled(page)
    assert len(analysed(page, "#panels > :last-child")) == 7
    page.fill("#compared", "20, 80")
    page.keyboard.press("Enter")
    expect(page.locator("#compared-help")).to_be_visible()
    page.click("#analyze-all")
    expect(page.locator("#notes")).to_contain_text("8/8 tokens")
    assert len(analysed(page)) == 8


def test_pieces_keys_and_half_a_character(page, viewer, tmp_path):
    live(page, viewer()[0], "a 🦊")
    table = pd.read_csv(downloaded(page, "#download-csv", tmp_path / "a.csv"))
    assert list(table.piece[table.token == "🦊"]) == [1, 2, 3, 4]
    page.click("#downloads summary")
    page.keyboard.press("Escape")
    expect(page.locator("#download-csv")).to_be_hidden()
    page.keyboard.press("Shift+P")
    expect(page.locator(".current")).to_be_visible()
    page.locator("#input").evaluate("input => { input.value = 'a \\ud83e'; input.dispatchEvent(new Event('input')); }")
    expect(page.locator("#error")).to_contain_text("half of a character")


def test_an_encoder_decoder_gets_a_source(page, viewer, tmp_path):
    config = transformers.T5Config(vocab_size=600, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    tiny.causal_tokenizer().save_pretrained(tmp_path)
    live(page, viewer(models=[str(tmp_path)])[0], "She drank")
    expect(page.locator("#notes")).to_contain_text("there is none")
    page.fill("#source", "Tea?")
    expect(page.locator("#text .context")).to_have_text("Tea?")
    expect(page.locator("#figures")).to_contain_text(
        shown(lp.score(tmp_path, "She drank", context="Tea?").summary["perplexity"])
    )
    expect(page.locator("#continue")).to_be_hidden()

    page.select_option("#examples", index=1)
    example = page.input_value("#input")
    page.locator("#source").press("End")
    page.keyboard.type("!")
    page.keyboard.press("Control+z")
    expect(page.locator("#source")).to_have_value("Tea?")
    assert page.input_value("#input") == example
    page.reload()
    expect(page.locator("#text .context")).to_have_text("Tea?")
    expect(page.locator("#source")).to_have_value("Tea?")


@pytest.mark.needs("kenlm")
def test_a_model_that_shows_only_its_targets(page, viewer, tmp_path):
    path = tiny_files.write_arpa(tmp_path / "a.arpa", [tiny.STORY.split()])
    live(page, viewer(models=[str(path)])[0], "She drank tea")
    expect(page.locator("#figures")).to_contain_text(shown(lp.score(path, "She drank tea").summary["perplexity"]))


def test_a_mistake_in_the_settings_file_names_its_keys(typed, tmp_path):
    (tmp_path / "a.toml").write_text("mask_probability = 7\n")
    assert "--" not in typed(["view", "--config", "a.toml"]).err
    with pytest.raises(lp.LogprobeError, match="'mask_probability'"):
        read_options(tmp_path / "a.toml", {})


def test_a_wide_interval_reads_as_too_little_text(page, causal, tmp_path):
    scores = lp.score(causal, tiny.STORY)
    scores.summary |= {"perplexity_low": 1.0, "perplexity_high": 48_755_243.0}
    assert "too little text" in repr(scores)
    opened(page, scores, tmp_path)
    expect(page.locator("#figures")).to_contain_text("too little text")
