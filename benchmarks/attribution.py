"""How often `attribute` finds a fact that was planted in one of ten real paragraphs, and how fast it is."""

import argparse
import math
import random
import re
from pathlib import Path

import numpy as np
import torch
from race import timed

import logprobe as lp

# Each has a statement, a question, and an answer in other words than the statement's. The names are made up.
FACTS = [
    ("The ferry to {place} is called the {name}.", "What is the ferry to {place} called?", "Its name is the {name}."),
    ("{name} founded the library of {place}.", "Who founded the library of {place}?", "The founder was {name}."),
    ("The bridge at {place} opened in {year}.", "When did the bridge at {place} open?", "That was in {year}."),
    ("{place} has {number} windmills.", "How many windmills are in {place}?", "There are {number} of them."),
    ("The flag of {place} shows a {animal}.", "What is on the flag of {place}?", "It has a {animal} on it."),
]
SYLLABLES = ["bar", "den", "fol", "gar", "hal", "kin", "lor", "mar", "nor", "pel", "ros", "tam", "vel", "wick"]
ANIMALS = ["badger", "heron", "wolf", "salmon", "falcon", "beaver", "horse", "swan", "lion", "goat", "bear", "crab"]


def paragraphs(path: Path, fewest: int, most: int) -> list[str]:
    """WikiText's whole paragraphs of so many words, without the spaces that it puts around punctuation."""
    lines = (re.sub(r" @(.)@ | (?=[,.;:)]|'s)|(?<=\() ", r"\1", line).strip() for line in path.open(encoding="utf-8"))
    return [line for line in dict.fromkeys(lines) if line.endswith(".") and fewest <= len(line.split()) <= most]


def values(chance: random.Random) -> dict[str, object]:
    place, first, last = ("".join(chance.sample(SYLLABLES, 2)).title() for _ in range(3))
    numbers = {"year": chance.randint(1700, 1999), "number": chance.randint(12, 98)}
    return {"place": place, "name": f"{first} {last}", "animal": chance.choice(ANIMALS)} | numbers


def planted(pool: list[str], n_cases: int, n_sources: int, seed: int) -> list[dict]:
    """Each row also has a `wrong` answer, with another value, and the `clean` sources, without the fact."""
    chance = random.Random(seed)
    rows = []
    for i in range(n_cases):
        true = values(chance)
        fact, question, answer = (each.format_map(true) for each in FACTS[i % len(FACTS)])
        while (wrong := FACTS[i % len(FACTS)][2].format_map(values(chance))) == answer:
            pass
        clean = chance.sample(pool, n_sources)
        at = chance.randrange(n_sources)
        sources = [*clean[:at], chance.choice([f"{fact} {clean[at]}", f"{clean[at]} {fact}"]), *clean[at + 1 :]]
        rows.append({"question": question, "answer": answer, "sources": sources, "at": at})
        rows[-1] |= {"wrong": wrong, "clean": clean}
    return rows


def found(model: lp.Model, rows: list[dict]) -> None:
    result = lp.attribute(model, rows)
    at = np.array([row["at"] for row in rows])
    for name in ("delta_bits", "alone_bits"):
        first = result.table[name].to_numpy().reshape(len(rows), -1).argmax(1)
        print(f"the planted paragraph comes first by {name}: {(first == at).sum()} of {len(rows)}")


def support(model: lp.Model, rows: list[dict]) -> None:
    kinds = {"true": ("answer", "sources"), "contradicted": ("wrong", "sources"), "absent": ("answer", "clean")}
    for kind, (answer, sources) in kinds.items():
        sentences = lp.attribute(model, rows, answer_column=answer, source_column=sources).sentences
        print(f"{kind}: {sentences.supported.sum()} of {len(rows)} called supported")


@torch.inference_mode()
def plain_loop(model: lp.Model, row: dict) -> list[float]:
    """One pass for each of the same prompts, with the head run only on the answer."""
    module, tokenizer = model.module, model.tokenizer
    answer = tokenizer(row["answer"], add_special_tokens=False).input_ids

    def bits(sources: list[str]) -> float:
        turn = [{"role": "user", "content": "\n\n".join([*sources, row["question"]])}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        ids = torch.tensor([prompt + answer[:-1]], device=model.device)
        logits = module(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
        return -logits.log_softmax(-1)[range(len(answer)), answer].sum().item() / math.log(2)

    sources = row["sources"]
    with_all, with_none = bits(sources), bits([])
    without = [bits(sources[:i] + sources[i + 1 :]) - with_all for i in range(len(sources))]
    return without + [with_none - bits([source]) for source in sources]


def speed(model: lp.Model, rows: list[dict]) -> None:
    model.module(torch.tensor([[1, 2]], device=model.device))
    lp.attribute(model, "Warm.", ["Up."])
    ours, result = timed(lambda: lp.attribute(model, rows))
    theirs, expected = timed(lambda: [plain_loop(model, row) for row in rows])
    figures = [result.table[name].to_numpy().reshape(len(rows), -1) for name in ("delta_bits", "alone_bits")]
    gap = np.abs(np.hstack(figures) - expected).max()
    print(f"attribute {ours:.1f} s; a plain loop {theirs:.1f} s; {theirs / ours:.2f}×; largest gap {gap:.0e} bits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["found", "support", "speed"])
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--sources", type=int, default=10)
    parser.add_argument("--words", type=int, nargs=2, default=[10, 25], help="the fewest and most in a paragraph")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cases = planted(paragraphs(args.wikitext, *args.words), args.cases, args.sources, args.seed)
    {"found": found, "support": support, "speed": speed}[args.trial](lp.load(args.model), cases)
