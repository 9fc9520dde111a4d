"""Pages show the picture or play the sound beside the text, and the viewer takes a dropped file."""

import base64

import httpx
import soundfile
from browsing import downloaded, live, opened, settled, shown
from playwright.sync_api import expect
from tiny_media import picture, sound

import logprobe as lp

DROP = """([name, type, data]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
  document.dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));
}"""


def drop(page, path, media_type):
    page.evaluate(DROP, [path.name, media_type, base64.b64encode(path.read_bytes()).decode()])


def test_a_page_shows_each_texts_image_unless_its_file_has_changed(page, seeing, tmp_path):
    picture(1, (70, 30)).save(tmp_path / "wide.png")
    scores = lp.score(seeing, ["the sea", "tea"], image=[tmp_path / "wide.png", picture(0)])
    opened(page, scores, tmp_path)
    for text, width in [("the sea", 70), ("tea", 48)]:
        page.locator("#texts").get_by_text(text, exact=True).first.click()
        expect(page.locator("#media img")).to_have_js_property("naturalWidth", width)
    picture(2).save(tmp_path / "wide.png")
    opened(page, scores, tmp_path)
    page.locator("#texts").get_by_text("the sea").first.click()
    expect(page.locator("#media")).to_have_text("wide.png is not in this page")


def test_a_page_plays_the_part_that_was_heard(page, hearing, tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(0, 4), 16_000)
    opened(page, lp.score(hearing, "tea", audio={"path": tmp_path / "a.wav", "start": 1, "end": 2.5}), tmp_path)
    expect(page.locator("#media audio")).to_have_js_property("duration", 1.5)


def test_the_viewer_takes_a_dropped_file(page, viewer, seeing, seeing_folder, hearing, hearing_folder, tmp_path):
    picture(0).save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.flac", sound(0), 16_000)

    def expect_figures(model, **given):
        expect(page.locator("#figures")).to_contain_text(
            shown(lp.score(model, "the sea", **given).summary["perplexity"])
        )
        settled(page)

    live(page, viewer(models=(str(seeing_folder), str(hearing_folder)))[0], "the sea")
    drop(page, tmp_path / "a.png", "image/png")
    expect_figures(seeing, image=picture(0))
    page.fill("#source", "What?")
    expect_figures(seeing, image=picture(0), context="What?")
    saved = downloaded(page, "#download-html", tmp_path / "saved.html")
    page.fill("#source", "")
    page.click("#detach")
    expect_figures(seeing)
    page.select_option("#model", str(hearing_folder))
    expect(page.locator("#error")).to_contain_text("Drop one")
    drop(page, tmp_path / "a.flac", "")
    expect_figures(hearing, audio=tmp_path / "a.flac")
    expect(page.locator("#attached audio")).to_have_js_property("duration", 1)
    page.goto(saved.as_uri())
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 48)


def test_a_request_names_no_file(viewer, tmp_path):
    host, _, query = viewer()[0].partition("/?")
    reply = httpx.post(
        f"{host}/api/score?{query}", json={"text": "a", "media": str(tmp_path / "a.png")}, trust_env=False
    )
    assert reply.status_code == 422


def test_each_side_of_a_pair_has_its_image(page, seeing, tmp_path):
    lp.pairs(seeing, "tea", image=[picture(1, (70, 30)), picture(0)]).to_html(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    for i, width in enumerate((70, 48)):
        expect(page.locator(".details img").nth(i)).to_have_js_property("naturalWidth", width)
