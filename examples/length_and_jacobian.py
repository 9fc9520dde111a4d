"""Raw, Jacobian and calibrated figures side by side, for texts cut to several lengths: see docs/jacobian.md.

python examples/length_and_jacobian.py --wikitext FOLDER --imdb reviews.csv
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import logprobe as lp

READINGS = {"raw": "log_perplexity_matrix", "code": "log_perplexity_code", "formula": "log_perplexity_formula"}


def articles(path: Path) -> list[str]:
    """Each article of a raw WikiText file, from its title on."""
    parts = re.split(r"(?<=\n \n)(?= = [^=].* = \n \n)", path.read_text(encoding="utf-8"))
    return [part.strip() for part in parts if part.strip()]


def cut(model: lp.Model, texts: list[str], lengths: list[int]) -> pd.DataFrame:
    """The first `length` tokens of each text that has as many as the longest."""
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    offsets = model.tokenizer([text[: 12 * max(lengths)] for text in texts], **options).offset_mapping
    kept = [(text, own) for text, own in zip(texts, offsets, strict=True) if len(own) >= max(lengths)]
    return pd.DataFrame([(n, text[: own[n - 1][1]]) for text, own in kept for n in lengths], columns=["length", "text"])


def held_out(model: lp.Model, reference: list[str], texts: list[str], lengths: list[int]) -> pd.DataFrame:
    """The scores of `texts` at each length, under a calibration that was fitted to `reference`."""
    calibration = lp.fit_length(
        lp.score(model, cut(model, reference, lengths if model.kind == "masked" else lengths[-1:]).text)
    )
    return lp.score(
        model, lp.read(cut(model, texts, lengths), column="text"), calibration=calibration, jacobian=True
    ).rows


def by_length(rows: pd.DataFrame) -> pd.DataFrame:
    """The mean over texts of each figure's logarithm to base 10, and how each length shares the extremes."""
    logs = pd.DataFrame({name: rows[column] / np.log(10) for name, column in READINGS.items()})
    table = logs.assign(calibrated=np.log10(rows.perplexity_adjusted)).groupby(rows.length).mean()
    for name, figure in (("raw", rows.perplexity), ("percentile", rows.percentile)):
        for end, among in (("worst", figure >= figure.quantile(0.9)), ("best", figure <= figure.quantile(0.1))):
            table[f"{end} tenth by {name}"] = among.groupby(rows.length).sum() / among.sum()
    return table


def plot(tables: dict[str, pd.DataFrame], path: Path) -> None:
    figure = Figure((11, 5.6), layout="constrained")
    for (top, bottom), (title, table) in zip(
        figure.subplots(2, len(tables), squeeze=False).T, tables.items(), strict=True
    ):
        for axes, names in ((top, ["code", "formula"]), (bottom, ["raw", "calibrated"])):
            for name in names:
                axes.plot(table[name] if axes is top else 10 ** table[name], "o-", label=name)
            axes.set_xscale("log")
            axes.set_xticks(table.index, table.index)
            axes.set_xticks([], minor=True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
        top.set(title=title, ylabel="Jacobian perplexity, power of 10")
        bottom.set(xlabel="Length (tokens)", ylabel="Perplexity", ylim=(0, None))
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with wiki.valid.raw and wiki.test.raw")
    parser.add_argument("--imdb", type=Path, required=True, help="a table of reviews with a column text")
    parser.add_argument("--causal", default="openai-community/gpt2")
    parser.add_argument("--masked", default="google-bert/bert-base-cased")
    parser.add_argument("--plot", type=Path, default=Path("jacobian.png"))
    args = parser.parse_args()
    causal, masked = lp.load(args.causal), lp.load(args.masked)
    reviews = [review.replace("<br />", " ") for review in lp.read(args.imdb, column="text")]
    valid, test = (articles(args.wikitext / f"wiki.{part}.raw") for part in ("valid", "test"))
    runs = {
        "Causal, WikiText-2": (causal, valid, test, [8, 32, 128, 512]),
        "Causal, IMDb": (causal, reviews[:120], reviews[120:360], [8, 20, 50, 128]),
        "Masked, IMDb": (masked, reviews[:30], reviews[120:150], [8, 16, 40]),
    }
    tables = {}
    for title, run in runs.items():
        tables[title] = by_length(rows := held_out(*run))
        print(f"\n{title}, {len(rows) // len(run[-1])} held-out texts; the first four columns are powers of 10")
        print(tables[title].round(3).to_string(), flush=True)
    plot(tables, args.plot)
