"""Captions against minicons' VLMScorer, transcripts against a plain loop, and the memory of a corpus of images."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from PIL import Image
from race import timed
from scipy.signal import resample_poly
from transformers import AutoProcessor, WhisperForConditionalGeneration

import logprobe as lp

CAPTIONS = [
    "A man in a red jacket rides a bicycle down a wet street.",
    "Two dogs are playing with a ball on the grass.",
    "A plate of pasta stands beside a glass of water.",
    "The sun sets behind a row of fishing boats in a small harbour.",
    "A child is looking out of the window of a train.",
]
SAID = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
MISHEARD = [("", ""), ("fellow", "yellow"), ("ask not", "asked"), ("can do", "could do"), ("And so", "So")]


def write_images(folder: Path, n_images: int) -> Path:
    """Write photographs' worth of pixels, and a table with five captions for each. Their content costs no time."""
    chance = np.random.default_rng(0)
    for number in range(n_images):
        image = Image.fromarray(chance.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480))
        image.save(folder / f"{number}.jpg")
    rows = [(f"{number}.jpg", caption) for number in range(n_images) for caption in CAPTIONS]
    pd.DataFrame(rows, columns=["file", "caption"]).to_csv(folder / "captions.csv", index=False)
    return folder / "captions.csv"


def report(
    name: str, ours: Callable[[], list[float]], peer: Callable[[], list[float]], every: int, repeats: int
) -> None:
    """The peer scores the first part in `every`, and its time is scaled."""
    runs = [(timed(ours), timed(peer)) for _ in range(repeats)]
    (_, found), (_, expected) = runs[0]
    np.testing.assert_allclose(found[: len(expected)], expected, atol=5e-3)
    own, other = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    gap = np.abs(np.subtract(found[: len(expected)], expected)).max()
    print(f"| {name} | {own:.3g} s | {other * every:.3g} s | {other * every / own:.2f}× | {gap:.0e} nats |", flush=True)


def captions(name: str, n_images: int, every: int, repeats: int, batch: int, folder: Path) -> None:
    from minicons.scorer import VLMScorer

    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False  # for both: an image is then one tile, and not up to 17
    scorer = VLMScorer(name, "cpu", dtype=torch.float32)
    scorer.tokenizer.image_processor.do_image_splitting = False
    model = lp.load(name, tokenizer=processor, device="cpu")
    path = write_images(folder, n_images)
    table = pd.read_csv(path).head(5 * n_images // every)
    turn = {"role": "user", "content": [{"type": "image"}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)

    def ours() -> list[float]:
        return list(lp.score(model, lp.read(path, column="caption", image_column="file"), progress=False).texts.logprob)

    def peer() -> list[float]:
        totals = []
        for _, rows in table.groupby(table.index // batch):
            images = [[Image.open(folder / file)] for file in rows.file]
            prompts, texts = [prompt] * len(rows), list(rows.caption)
            totals += scorer.conditional_score(prompts, texts, images, reduction=lambda each: each.sum().item())
        return totals

    lp.score(model, "a", image=Image.new("RGB", (8, 8)), progress=False)  # the probe runs once for a model
    report(f"{n_images} images with 5 captions each, against minicons", ours, peer, every, repeats)


def transcripts(name: str, speech: Path, n_recordings: int, repeats: int, folder: Path) -> None:
    processor = AutoProcessor.from_pretrained(name)
    module = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
    model = lp.load(name, device="cpu")
    sound, rate = soundfile.read(speech, always_2d=True)
    sound = resample_poly(sound.mean(1), 16_000, rate)
    for number in range(n_recordings):  # each begins a little later, so that all differ
        soundfile.write(folder / f"{number}.wav", sound[100 * number :], 16_000)
    rows = [(folder / f"{number}.wav", SAID.replace(*change)) for number in range(n_recordings) for change in MISHEARD]
    files, texts = zip(*rows, strict=True)
    start = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )

    @torch.inference_mode()
    def plain(file: Path, text: str) -> float:
        heard = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt").input_features
        ids = processor.tokenizer(f" {text}", add_special_tokens=False).input_ids
        logits = module(heard, decoder_input_ids=torch.tensor([start + ids]), use_cache=False).logits[0]
        return logits[len(start) - 1 : -1].log_softmax(-1)[range(len(ids)), ids].sum().item()

    def ours() -> list[float]:
        return list(lp.score(model, texts, audio=files, progress=False).texts.logprob)

    lp.score(model, "a", audio=(np.zeros(100), 16_000), progress=False)
    work = f"{n_recordings} recordings with 5 transcripts each, against a plain loop"
    report(work, ours, lambda: [plain(*row) for row in rows], 1, repeats)


def memory(n_images: int, folder: Path) -> None:
    """A tiny random model stands in, so that what grows with the images would show."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import tiny_media

    model = tiny_media.save("idefics3", folder / "model")
    for count in (n_images, 10 * n_images):
        (data := folder / str(count)).mkdir()
        command = ["corpus", write_images(data, count), "-c", "caption", "--image-column", "file", "-m", model]
        command += ["-o", data / "run", "--no-progress"]
        process = subprocess.Popen([sys.executable, "-m", "logprobe", *command], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        print(f"| corpus of {count:,} images | peak memory {usage.ru_maxrss / 1024:,.0f} MB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["captions", "transcripts", "memory"])
    parser.add_argument("--model", help="By default SmolVLM-256M-Instruct, or whisper-tiny.")
    parser.add_argument("--count", type=int, default=20, help="Images or recordings.")
    parser.add_argument("--speech", type=Path, help="jfk.flac, from the tests of github.com/openai/whisper.")
    parser.add_argument("--every", type=int, default=1, help="minicons scores one part in so many.")
    parser.add_argument("--batch", type=int, default=5, help="For minicons.")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if args.job == "captions":
            name = args.model or "HuggingFaceTB/SmolVLM-256M-Instruct"
            captions(name, args.count, args.every, args.repeats, args.batch, Path(temporary))
        elif args.job == "transcripts":
            transcripts(args.model or "openai/whisper-tiny", args.speech, args.count, args.repeats, Path(temporary))
        else:
            memory(args.count, Path(temporary))
