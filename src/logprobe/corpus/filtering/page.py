"""The report of a filtering: the distribution, what each rule did, and documents to read."""

import math
from collections.abc import Iterator

import pandas as pd

from logprobe.core.wording import number, plural
from logprobe.corpus.filtering.measures import COSTS
from logprobe.corpus.filtering.ranking import MOST_RANKED
from logprobe.corpus.filtering.rules import Rules
from logprobe.corpus.filtering.samples import SHOWN_CHARACTERS, Sample, without_folders
from logprobe.corpus.filtering.tally import Tally
from logprobe.corpus.scored import Scored
from logprobe.results.display.palette import REDDEST_BITS
from logprobe.results.display.report import Part, coloured, heading, paragraph, picture, report, table
from logprobe.results.runs import perplexity_name

_MOST_GROUPS = 50


def page_of(scored: Scored, rules: Rules, tally: Tally, samples: dict[int, Sample]) -> str:
    in_words = {"perplexity": perplexity_name(scored.manifest.model), "bits_per_byte": "bits per byte"}
    measure = in_words.get(rules.measure, rules.measure)

    def documents(rows: pd.DataFrame) -> Iterator[Part]:
        for row in rows.to_dict("records"):
            sample = samples[row["text_id"]]
            group = f" · {rules.within} {without_folders(row['group'])}" if rules.within else ""
            percentile = "" if pd.isna(row["percentile"]) else f" · percentile {row['percentile']:.1f}"
            flaws = "".join(f" · {kind} {row[kind]:.2f}" for kind in ("padding", "unknown") if row[kind] >= 0.005)
            yield paragraph(
                f"{sample.place}{group} · {measure} {number(row['value'])}{percentile} · "
                f"{plural(row['n_words'], 'word')} · repetition {row['repetition']:.2f}{flaws}"
            )
            yield coloured(sample.text + " …" * sample.is_cut, sample.spans)

    parts = [*_overview(scored, rules, tally, measure), heading("Samples from each band")]
    parts.append(
        paragraph(
            f"Drawn at random, and cut to {SHOWN_CHARACTERS} characters. Tokens run from green, which the model "
            f"expected, to red, at {REDDEST_BITS} bits of surprisal or more."
        )
    )
    for i, cut in sorted(enumerate(tally.cuts), key=lambda each: each[1].band is None):
        if i and len(rows := tally.examples(i)):  # the first cut takes what has no text to show
            title = cut.name.capitalize() if cut.band else f"Removed by {cut.name}"
            parts += [heading(title, 3), *documents(rows)]
    sides = [(cut, *tally.beside(i)) for i, cut in enumerate(tally.cuts) if cut.has_sides]
    parts += [heading("Either side of each cut")] * bool(sides)
    for cut, taken, passed in sides:
        after = tally.cuts[tally.cuts.index(cut) + 1].name
        if cut.band:
            parts.append(heading(f"Between {cut.name} and {after}", 3))
            titles = (f"Last of the {cut.name}", f"First of the {after}")
        else:
            parts.append(heading(cut.name, 3))
            titles = ("Just removed", "Just passed")
        for title, rows in zip(titles, (taken, passed), strict=True):
            parts.append(heading(title, 4))
            parts += list(documents(rows)) or [paragraph("None.")]
    return report(f"Filter report: {scored.folder.resolve().name}", parts)


def _overview(scored: Scored, rules: Rules, tally: Tally, measure: str) -> Iterator[Part]:
    counts = scored.counts
    outcomes = tally.by_outcome()
    n_kept = int(outcomes.documents[outcomes.outcome == "kept"].sum())
    yield paragraph(
        f"{n_kept:,} of {plural(counts.n_documents, 'document')} kept ({n_kept / counts.n_documents:.1%}), by "
        f"{measure} under {without_folders(scored.manifest.model['name'])}."
    )
    if counts.n_set_aside:
        yield paragraph(f"Not counted: {plural(counts.n_set_aside, 'record')} set aside when the corpus was scored.")
    yield heading("What each rule did")
    percentiles = "Length-fair percentiles" if rules.length_fair else "Percentiles"
    within = f"within each {rules.within}, " if rules.within else ""
    sample = f", or a sample of {MOST_RANKED:,}" if counts.n_documents > MOST_RANKED else ""
    yield paragraph(
        f"A document counts toward the first rule that takes it. {percentiles} are taken {within}among the documents "
        f"that pass the other rules{sample}. Lowest and highest are of {measure}."
    )
    yield table(outcomes)
    if rules.within:
        yield from _groups(rules.within, tally)
    is_cost = rules.measure in COSTS
    lowest = 0 if is_cost else -math.inf
    if len(plotted := tally.plotted[tally.plotted.value.between(lowest, math.inf, inclusive="neither")]):
        from logprobe.corpus.filtering.distribution import distribution  # matplotlib takes a second to import

        yield heading("Distribution")
        if len(tally.plotted) < counts.n_documents:
            yield paragraph(f"Of a random {len(tally.plotted):,} documents.")
        names = [cut.name for cut in tally.cuts]
        figure = distribution(
            plotted.value.to_numpy(), plotted.n_words.to_numpy(), plotted.outcome.to_numpy(), names, measure, is_cost
        )
        yield picture(figure, f"A histogram of {measure}, and {measure} against length, by outcome")


def _groups(within: str, tally: Tally) -> Iterator[Part]:
    totals = tally.totals
    bands = {i: cut.band for i, cut in enumerate(tally.cuts) if cut.band}
    sizes = totals.groupby("group").documents.sum().sort_values(ascending=False, kind="stable")
    frame = sizes.head(_MOST_GROUPS).to_frame()
    for outcome, band in bands.items():
        own = totals[totals.outcome == outcome].set_index("group").reindex(frame.index)
        frame[band] = own.documents.fillna(0).astype(int)
        frame[f"{band} from"] = own.lowest
        frame[f"{band} to"] = own.highest
    yield heading(f"By {within}")
    if len(sizes) > _MOST_GROUPS:
        yield paragraph(f"The {_MOST_GROUPS} largest of {len(sizes):,} groups.")
    yield table(frame.rename(index=without_folders).reset_index())
