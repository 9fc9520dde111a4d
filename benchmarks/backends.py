"""GGUF files against llama-perplexity on the same build, and `corpus` with an n-gram model against a loop of kenlm."""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
from race import timed

import logprobe as lp

CHUNK = 512
GIVEN = 257  # llama-perplexity scores the rest of each chunk


def chunks(model: lp.Model, text: str, n_chunks: int) -> list[list[int]]:
    from logprobe.engine.protocol import backend_of

    ids = backend_of(model).vocabulary.tokenize([text[: 8 * CHUNK * n_chunks]]).ids.tolist()
    return [ids[first : first + CHUNK] for first in range(0, n_chunks * CHUNK, CHUNK)]


def gguf(file: Path, program: Path, wikitext: Path, n_chunks: int, repeats: int) -> None:
    """Neither's time includes loading. Both run with llama.cpp's own defaults for attention."""
    model = lp.load(file, dtype="float16")
    rows = chunks(model, wikitext.read_text(encoding="utf-8"), n_chunks)
    options = {"context": [row[:GIVEN] for row in rows], "bos": False, "window": CHUNK}
    lp.score(model, "warm", window=CHUNK)
    command = [program, "-m", file, "-f", wikitext, "-c", CHUNK, "-b", CHUNK, "--chunks", n_chunks]
    seconds: dict[str, list[float]] = {"ours": [], "theirs": []}
    for _ in range(repeats):
        took, scores = timed(lambda: lp.score(model, [row[GIVEN:] for row in rows], **options))
        seconds["ours"].append(took)
        took, perplexity = timed_perplexity(list(map(str, command)))
        seconds["theirs"].append(took)
    ours, theirs = map(statistics.median, seconds.values())
    print(
        f"{file.name}: perplexity {scores.summary['perplexity']:.4f} in {ours:.1f} s; llama-perplexity {perplexity} in "
        f"{theirs:.1f} s; {theirs / ours:.0%} of its speed"
    )


def timed_perplexity(command: list[str]) -> tuple[float, str]:
    """From its line that announces the calculation to its result."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        next(line for line in process.stdout if "calculating perplexity" in line)
        took, line = timed(lambda: next(line for line in process.stdout or () if "Final estimate" in line))
        process.communicate()
    return took, re.findall(r"PPL = (\S+)", line)[0]


def write_arpa(path: Path, sentences: list[list[str]], order: int = 5) -> None:
    """Relative frequencies, which take as long to look up as smoothed ones."""
    counts: Counter[tuple[str, ...]] = Counter({("<unk>",): 1})
    for sentence in sentences:
        words = ("<s>", *sentence, "</s>")
        counts.update(words[i : i + n] for n in range(1, order + 1) for i in range(len(words) - n + 1))
    counts[()] = sum(count for gram, count in counts.items() if len(gram) == 1)
    sections = [[gram for gram in counts if len(gram) == n] for n in range(1, order + 1)]
    with path.open("w", encoding="utf-8") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={len(grams)}\n" for n, grams in enumerate(sections, 1)))
        for n, grams in enumerate(sections, 1):
            file.write(f"\n\\{n}-grams:\n")
            backoff = "\t-0.3" * (n < order)
            for gram in grams:
                file.write(f"{math.log10(counts[gram] / counts[gram[:-1]] / 2):.4f}\t{' '.join(gram)}{backoff}\n")
        file.write("\n\\end\\\n")


def ngram(texts: list[str], copies: int, folder: Path, in_pieces: bool) -> None:
    """The loop reads JSON Lines, scores each document, and writes it back with its score."""
    import kenlm
    import sentencepiece

    cut = str
    tokenizer = None
    if in_pieces:
        options = {"model_prefix": folder / "sp", "vocab_size": 8000, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), **options)
        tokenizer = str(folder / "sp.model")
        encode = sentencepiece.SentencePieceProcessor(model_file=tokenizer).encode_as_pieces
        cut = lambda line: " ".join(encode(line))  # noqa: E731
    write_arpa(folder / "lm.arpa", [cut(text).split() for text in texts[::2]])
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts * copies)))
    model = lp.load(folder / "lm.arpa", tokenizer=tokenizer)
    peer = kenlm.Model(str(folder / "lm.arpa"))

    def loop() -> float:
        total = 0.0
        with corpus.open() as lines, (folder / "scored.jsonl").open("w") as scored:
            for document in map(json.loads, lines):
                document["logprob"] = sum(
                    peer.score(cut(line)) for line in document["text"].split("\n") if line.strip()
                )
                scored.write(json.dumps(document) + "\n")
                total += document["logprob"] * math.log(10)
        return total

    theirs, total = min(timed(loop) for _ in range(2))
    runs = [timed(lambda out=out: lp.score_corpus(model, corpus, folder / out, eos=True)) for out in "ab"]
    ours, summary = min(runs, key=lambda run: run[0])
    assert math.isclose(total, summary["logprob"], rel_tol=1e-3), (total, summary["logprob"])
    print(
        f"{'pieces' if in_pieces else 'words'}: {summary['n_tokens']:,} tokens in {ours:.1f} s; the loop in "
        f"{theirs:.1f} s; {theirs / ours:.0%} of its speed"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--llama-perplexity", type=Path, help="of the build that llama-cpp-python uses")
    parser.add_argument("--wikitext", type=Path, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--data", type=Path, help="for n-grams: a csv with a column `text`, such as IMDb reviews")
    parser.add_argument("--copies", type=int, default=20)
    args = parser.parse_args()
    for each in args.gguf:
        gguf(each, args.llama_perplexity, args.wikitext, args.chunks, args.repeats)
    for pieces in (False, True) if args.data else ():
        with tempfile.TemporaryDirectory() as scratch:
            ngram(pd.read_csv(args.data).text.tolist(), args.copies, Path(scratch), pieces)
