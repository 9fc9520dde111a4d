"""What the page of a corpus run says a threshold would drop is what the command that it shows drops."""

import json
import shlex
import shutil

import pandas as pd
import pytest
from browsing import downloaded
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from tiny import STORY

import logprobe as lp
from logprobe.io.names import shard_path
from logprobe.viewer.app import Guard
from logprobe.viewer.options import ViewerOptions
from logprobe.viewer.serve import app_for

SOURCES = ["web", "<i>books</i>", None]


@pytest.fixture(scope="module")
def run(causal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    words = STORY.split()
    texts = [" ".join(words[i % 17 : i % 17 + 3 + i % 11]) + f" {i}" for i in range(90)]
    texts += ["", texts[0], "buy now " * 20, "tea" + " " * 40 + "left"]
    rows = [{"text": text, "meta": {"source": SOURCES[i % 3]}, "perplexity": i % 7 - 3} for i, text in enumerate(texts)]
    lines = list(map(json.dumps, rows))
    (folder / "in.jsonl").write_text("\n".join([*lines[:40], "{broken", *lines[40:]]))
    with pytest.warns(lp.LogprobeWarning, match="set aside"):
        lp.score_corpus(causal, folder / "in.jsonl", folder / "my run", tokens=True, shard_bytes=3000)
    return folder / "my run"


def app_of(folder):
    return app_for(str(folder), None, ViewerOptions(), Guard("sesame"))


def client_of(folder):
    return TestClient(app_of(folder), base_url="http://localhost", headers={"Authorization": "Bearer sesame"})


def removed_by(command, typed, tmp_path):
    shutil.rmtree(tmp_path / "kept", ignore_errors=True)
    assert typed([*shlex.split(command)[1:], "--removed", "removed.parquet"]).status == 0
    return pd.read_parquet(tmp_path / "removed.parquet")


def test_the_command_drops_what_the_answer_says(run, typed, tmp_path):
    client = client_of(run)
    scores = pd.read_parquet(run)
    tie = repr(float(scores.bits_per_byte[5]))
    for query in [
        {},
        {"min": tie, "max": tie},
        {"measure": "lp_perplexity", "min": "300", "junk": "true"},
        {"measure": "input.perplexity", "min": "-2", "max": "2", "junk": "true"},
        {"measure": "n_words", "min": "none", "max": "none"},
    ]:
        answer = client.get("/api/threshold", params=query).json()
        removed = removed_by(answer["command"], typed, tmp_path)
        assert answer["verdict"]["headline"].startswith(f"Drops {len(removed)} of 94 documents")
        sources = removed.groupby(removed.meta.str["source"].fillna("(missing)")).n_tokens.agg(["count", "sum"])
        name, _, n_dropped, _, _, tokens_dropped, _ = answer["sources"]["cells"]
        said = {key: (n, tokens) for key, n, tokens in zip(name, n_dropped, tokens_dropped, strict=True) if n}
        assert said == {key: (n, tokens) for key, n, tokens in sources.itertuples()}
        assert sum(answer["bars"]["kept"]) == 94 - len(removed)
        for threshold in answer["samples"]:
            for is_dropped, side in enumerate(threshold["parts"]):
                lines = [int(each["label"].rpartition(" ")[2]) for each in side["parts"] if each["part"] == "coloured"]
                assert all((line in set(removed.line)) == is_dropped for line in lines)


def test_samples_are_the_nearest_and_may_be_of_one_source(run):
    scores = pd.read_parquet(run).query("n_scored > 0")
    web = scores[scores.meta.str["source"] == "web"].sort_values("bits_per_byte")
    answer = client_of(run).get("/api/threshold", params={"max": web.bits_per_byte.iloc[9], "source": "web"}).json()
    sides = [[each["pieces"] for each in side["parts"][1:]] for side in answer["samples"][0]["parts"]]
    texts = [["".join(piece for piece, _ in pieces) for pieces in side] for side in sides]
    assert texts == [web.text.iloc[[9, 8, 7]].tolist(), web.text.iloc[10:13].tolist()]


def test_bad_questions_are_refused_in_plain_words(run):
    client = client_of(run)
    for query, words in [({"max": "nan"}, "must be a number"), ({"min": 3, "max": 2}, "Swap"), ({"by": "x"}, "'x'")]:
        assert words in client.get("/api/threshold", params=query).json()["error"]
    assert client.get("/api/threshold", params={"run": "another"}).status_code == 409


def test_an_unfinished_run_opens_and_grows(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for shard in copy.glob("*.parquet"):
        shard.unlink()
    client = client_of(copy)
    assert "0 of 95 documents are scored so far" in client.get("/").text
    shutil.copy(shard_path(run, 2), copy)
    part = pd.read_parquet(shard_path(run, 2))
    assert f"{len(part)} of 95 documents are scored so far" in client.get("/").text
    answer = client.get("/api/threshold", params={"measure": "n_words", "max": 7, "junk": "true"}).json()
    assert answer["verdict"]["headline"].startswith(f"Drops {(part.n_words > 7).sum()} of {len(part)} ")
    assert answer["samples"][0]["parts"][0]["parts"][1]["part"] == "coloured"
    shutil.copytree(run, copy, dirs_exist_ok=True)
    assert "scored so far" not in client.get("/").text


def test_a_threshold_is_dragged_typed_and_taken_away(page, serve_app, run, typed, tmp_path):
    def settled():
        expect(page.locator(".threshold")).to_have_attribute("aria-busy", "false")
        return page.locator("#command").text_content()

    page.goto(serve_app(app_of(run)))
    first = settled()
    plot = page.locator(".distribution").bounding_box()
    page.mouse.move(plot["x"], plot["y"] + 80)
    page.mouse.down()
    page.mouse.move(plot["x"] + plot["width"] / 3, plot["y"] + 80, steps=5)
    page.mouse.up()
    dragged = settled()
    assert f"--min-value {page.input_value('#min')} " in dragged
    page.keyboard.press("ArrowRight")
    stepped = settled()
    assert len({first, dragged, stepped}) == 3
    page.fill("#max", "")
    page.keyboard.press("Enter")
    assert "--max-value" not in settled()
    page.go_back()
    expect(page.locator("#command")).to_have_text(stepped)

    page.get_by_label("Drop junk too").check()
    page.locator("#sources tbody tr", has_text="<i>books</i>").click()
    page.reload()
    command = settled()
    n_removed = len(removed_by(command, typed, tmp_path))
    expect(page.locator("#verdict")).to_contain_text(f"Drops {n_removed} of 94")
    expect(page.locator("#verdict")).to_contain_text("1 duplicated")
    assert all("<i>books</i>" in label for label in page.locator("#samples p.muted").all_text_contents())
    shown = [page.locator(part).text_content() for part in ("#verdict", "#sources", "#samples")]
    copy = downloaded(page, "#download-html", tmp_path / "a.html")

    page.route("**/api/threshold*", lambda route: route.abort())
    page.get_by_label("Measure").select_option("n_words")
    expect(page.locator("#error")).to_contain_text("doesn't answer")
    expect(page.get_by_role("button", name="Copy")).to_be_disabled()

    assert str(run.parent) not in copy.read_text()
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(copy.as_uri())
    expect(page.locator("#sources tbody tr")).to_have_count(3)
    assert [page.locator(part).text_content() for part in ("#verdict", "#sources", "#samples")] == shown
    assert page.locator("#command").text_content() == command.replace(str(run), "my run")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
