"""Steps that the tests of the page share."""

import json
import re

import pandas as pd
from playwright.sync_api import expect

GRAY = "rgb(200, 200, 200)"


def settled(page):
    expect(page.locator("#progress")).to_be_hidden()
    expect(page.locator("#status")).to_contain_text("Done")


def live(page, address, text, model=None):
    page.goto(address)
    if model:
        page.select_option("#model", str(model))
    page.fill("#input", text)
    expect(page.locator(".reading").first).to_have_text(text)
    settled(page)


def opened(page, scores, tmp_path):
    scores.to_html(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#result")).to_be_visible()


def colours(page, within="#text"):
    expect(page.locator(f"{within} .token").first).to_be_attached()
    return page.locator(f"{within} .token").evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")


def analysed(page, within="#text"):
    return {i for i, colour in enumerate(colours(page, within)) if colour != GRAY}


def downloaded(page, button, path):
    page.click("#downloads summary")
    with page.expect_download() as started:
        page.click(button)
    started.value.save_as(path)
    return path


def shown(value):
    return f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"


def boot(path):
    """The data of a page that was written."""
    return json.loads(re.search('<script id="boot" type="application/json">(.*?)</script>', path.read_text())[1])


def cells(table, name):
    """The cells of a column, in a table that has been drawn."""
    expect(table.locator("thead")).to_contain_text(name)
    names = table.locator("thead tr:first-child > *").all_text_contents()
    return table.locator(f"tbody td:nth-child({names.index(name) + 1})")


def downloaded_table(page, within):
    with page.expect_download() as started:
        within.get_by_role("button", name="Download table").click()
    return pd.read_csv(started.value.path())
