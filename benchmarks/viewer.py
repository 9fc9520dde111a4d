"""How soon a saved result of 50,000 tokens shows its first screen, and how smoothly it scrolls."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import corpora
import transformers
from playwright.sync_api import sync_playwright

import logprobe as lp

FIRST_SCREEN = """
new MutationObserver((_, observer) => {
  if (!document.querySelector('.token')) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => (window.painted = performance.now())));
}).observe(document, { childList: true, subtree: true });
"""
SCROLL = """async () => {
  const [text, gaps] = [document.getElementById('text'), []];
  for (let last = await new Promise(requestAnimationFrame); gaps.length < 600; ) {
    text.scrollTop += 40;
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
  }
  return gaps;
}"""


def saved_page(wikitext: Path, path: Path) -> None:
    """The page's cost doesn't depend on the scores, so a small random model with GPT-2's tokenizer supplies them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1))
    text = corpora.first_tokens(wikitext.read_text(encoding="utf-8"), tokenizer, 50_000)
    lp.score(lp.load(module, tokenizer=tokenizer), text, entropy=True, rank=True, top_k=5).to_html(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        saved_page(parser.parse_args().wikitext, file := Path(folder, "page.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        first_screens = []
        for _ in range(5):
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.add_init_script(FIRST_SCREEN)
            page.goto(file.as_uri())
            page.wait_for_timeout(1500)
            first_screens.append(page.evaluate("window.painted"))
        gaps = sorted(page.evaluate(SCROLL))
        print(f"{file.stat().st_size / 1e6:.1f} MB; first screen in ms: {', '.join(f'{t:.0f}' for t in first_screens)}")
        print(f"ms between frames: median {statistics.median(gaps):.1f}, 95% {gaps[570]:.1f}, longest {gaps[-1]:.1f}")
