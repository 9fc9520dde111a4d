"""Made-up data and tokenizers in the sizes of the real ones, for a machine without a network."""

import json
import random
from pathlib import Path

from logprobe.lab.training.tokenizer import train_tokenizer

_PARADIGMS, _PAIRS, _LONG_WORDS = 67, 1000, 320_000


def write_all(folder: Path) -> list[str]:
    """Returns the options of speed.py that name them."""
    chance = random.Random(0)
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = ["".join(chance.choices(syllables, k=chance.randint(1, 3))) for _ in range(6000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    running = chance.choices(words, weights, k=_LONG_WORDS + _PARADIGMS * _PAIRS * 12)
    text = " ".join(running[:_LONG_WORDS])
    (folder / "long.txt").write_text(text)
    with (folder / "pairs.jsonl").open("w") as file:
        for number in range(_PARADIGMS * _PAIRS):
            first = _LONG_WORDS + 12 * number
            good = running[first : first + chance.randint(5, 11)]
            bad = list(good)
            bad[chance.randrange(1, len(bad))] = chance.choice(words)
            sides = {"sentence_good": " ".join(good) + ".", "sentence_bad": " ".join(bad) + "."}
            file.write(json.dumps({"UID": str(number // _PAIRS)} | sides) + "\n")
    for kind in ("causal", "masked"):
        tokenizer = train_tokenizer("bpe", [text], len(text), 16_000, masked=kind == "masked")
        if kind == "causal":
            tokenizer.backend_tokenizer.post_processor = None  # as GPT-2's, it adds nothing by itself
        tokenizer.save_pretrained(folder / kind)
    options = {"--blimp": "pairs.jsonl", "--wikitext": "long.txt", "--causal": "causal", "--masked": "masked"}
    return [word for option, name in options.items() for word in (option, str(folder / name))]
