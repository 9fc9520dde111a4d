"""How soon a saved result of 50,000 tokens shows its first screen, and how smoothly it scrolls; a large run too."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import corpora
import numpy as np
import pandas as pd
import transformers
from playwright.sync_api import Browser, sync_playwright

import logprobe as lp
from logprobe.engine.identity import Identity
from logprobe.engine.protocol import Backend
from logprobe.inputs.tokens.vocabulary import Vocabulary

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


def saved_run(wikitext: Path, folder: Path, n_texts: int = 100_000) -> None:
    words = wikitext.read_text(encoding="utf-8").split()
    texts = [" ".join(words[2 * i : 2 * i + 12]) for i in range(n_texts)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = lp.Model(Uniform(name="uniform", vocabulary=Vocabulary(tokenizer), n_logits=len(tokenizer)))
    lp.score(model, lp.read(pd.DataFrame({"id": range(n_texts), "text": texts}))).save(folder)


class Uniform(Backend):
    def run(self, plan, wanted, report):
        return {"logprob": -np.log(2 + plan.reads.target)}

    def identity(self, afresh=False):
        return Identity("uniform", "")


def seconds_to_open(browser: Browser, folder: Path) -> float:
    """From typing the command to the table's first rows, in a browser that is running."""
    page = browser.new_page()
    began = time.perf_counter()
    command = [sys.executable, "-m", "logprobe", "view", folder, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        page.goto(next(word for line in server.stdout or () for word in line.split() if word.startswith("http")))
        page.wait_for_selector("#texts tbody tr")
        seconds = time.perf_counter() - began
        server.terminate()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        wikitext = parser.parse_args().wikitext
        saved_page(wikitext, file := Path(folder, "page.html"))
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
        saved_run(wikitext, run := Path(folder, "run"))
        print("100,000 texts, seconds:", ", ".join(f"{seconds_to_open(browser, run):.2f}" for _ in range(5)))
