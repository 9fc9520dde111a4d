"""`logprobe.filter_corpus`: count, copy what is kept, list what is not, and report."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from logprobe.core.errors import LogprobeError, warn
from logprobe.core.wording import plural
from logprobe.corpus.cluster import check_cluster, cluster_for
from logprobe.corpus.filtering.copying import copy_kept
from logprobe.corpus.filtering.facts import gather_facts, question_of
from logprobe.corpus.filtering.originals import originals
from logprobe.corpus.filtering.page import page_of
from logprobe.corpus.filtering.ranking import judge_for
from logprobe.corpus.filtering.removed import removed_from
from logprobe.corpus.filtering.rules import JUNK, Prefer, Rules, rules_of
from logprobe.corpus.filtering.samples import samples_of
from logprobe.corpus.filtering.tally import Tally, tally_of
from logprobe.corpus.filtering.workspace import working, workspace_of
from logprobe.corpus.folder import local_path
from logprobe.corpus.inputs import patterns_of
from logprobe.corpus.scored import Scored, open_scored
from logprobe.engine.protocol import Model
from logprobe.io.names import TABLE_SUFFIXES, is_local, suffix_of
from logprobe.io.writing.atomic import check_creatable, check_no_input, check_writable, write_text
from logprobe.io.writing.export import format_of, write_parts
from logprobe.results.display.terminal import progress_bar

AnyPath = str | os.PathLike[str]
Bound = float | Sequence[float | None] | None

_JUNK_IN_WORDS = {
    "repetition": "made mostly of repetition",
    "padding": "padded with runs of whitespace",
    "unknown": "with much that the tokenizer drops or doesn't know",
}


def filter_corpus(
    folder: AnyPath,
    output: AnyPath | None = None,
    *,
    measure: str | Sequence[str] | None = None,
    drop_duplicates: bool | None = None,
    min_words: int | None = None,
    max_repetition: float | None = None,
    max_padding: float | None = None,
    max_unknown: float | None = None,
    min_value: Bound = None,
    max_value: Bound = None,
    min_percentile: Bound = None,
    max_percentile: Bound = None,
    thirds: bool = False,
    length_fair: bool = False,
    within: str | None = None,
    max_documents: int | None = None,
    max_tokens: int | None = None,
    prefer: Prefer | None = None,
    removed: AnyPath | None = None,
    report: AnyPath | None = None,
    guard_formulas: bool | None = None,
    inputs: AnyPath | Iterable[AnyPath] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    model: Model | AnyPath | None = None,
    trust_remote_code: bool = False,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Pick documents of a scored corpus, and copy them from its input unchanged. The same call resumes.

    A document meets the rules in the order in which they stand here, and counts toward the first that takes it.
    Percentiles, thirds and budgets rank the documents. Then junk is removed first: by default `drop_duplicates` is
    True, `max_repetition` 0.5, `max_padding` 0.1 and `max_unknown` 0.05.

    Args:
        folder: What `logprobe.score_corpus` wrote.
        output: A new folder for the kept documents. Without one they are only counted.
        measure: The column that values, percentiles and budgets go by: any that holds numbers, ours or yours. By
            default documents are ranked by bits per byte, and values are perplexities. With a list of columns, each
            bound is a list too, with None for a column that has no such bound. A budget or thirds then go by the
            column without bounds, or else by the first.
        drop_duplicates: Remove a document whose text and context are exactly those of an earlier one.
        min_words: Remove shorter documents.
        max_repetition: Remove documents of which a larger share, from 0 to 1, repeats itself.
        max_padding: Remove documents of which a larger share is runs of blanks.
        max_unknown: Remove documents with a larger share of what the tokenizer drops, doesn't know, or spells in
            bytes.
        min_value: Remove documents with a lower value.
        max_value: Remove documents with a higher value. For `ifd` it is 1 by default.
        min_percentile: Remove those below it, from 0 to 100, among the documents that are left.
        max_percentile: Remove those above it.
        thirds: Split what is kept into head, middle and tail. The head is the end that a budget prefers.
        length_fair: Rank each document against those of its length.
        within: Rank apart for each value of this column, such as "file" or "meta.language".
        max_documents: Keep at most this many of the documents that are left.
        max_tokens: Keep documents while their tokens fit in this budget.
        prefer: What fills a budget first: the "lowest" values, the "highest", or a fixed "random" order. By default
            the lowest perplexity or bits per byte, and the highest `ifd` or `log_ratio`.
        removed: A file for a table of the removed documents, with their scores and the rule for each.
        report: An html file for the distribution and coloured samples.
        guard_formulas: For a list in csv or tsv, as in `Scores.export`. The kept documents stay exact.
        inputs: Where the input is now, if it has moved, or if its address needs a password or a signature.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        model: The model, if it has moved or was never saved. It colours the report's samples.
        trust_remote_code: Allow that model to run the Python code in its repository.
        progress: Show a bar on long work. By default only in a terminal.

    Returns:
        A row for each `rule`: its `outcome`, how many `documents`, `words` and `tokens` it took, their `percent`, and
        their `lowest` and `highest` value of the measure that `attrs["measure"]` names.
    """
    arguments = locals()
    check_cluster(workers, scheduler)
    scored = open_scored(local_path(folder, "The scored corpus"))
    rules = rules_of(scored, arguments)
    output = None if output is None else local_path(output, "The output")
    removed = None if removed is None else local_path(removed, "The list of removed documents")
    report = None if report is None else local_path(report, "The report")
    patterns = [] if inputs is None else patterns_of(inputs)
    _check_targets(scored, rules, output, removed, report)
    question = question_of(scored, rules)
    cuts = rules.cuts()

    with working(scored, rules, output) as workspace, cluster_for(workers, scheduler) as cluster:
        is_copying = output is not None and not workspace.is_delivered
        sources = originals(cluster, scored, patterns, progress) if is_copying else []
        with progress_bar("Reading scores", progress) as advance:
            facts = gather_facts(cluster, scored, question, workspace.facts, advance)
        judge = judge_for(facts, rules)
        tally = tally_of(judge.blocks(), cuts)
        _check_has_values(scored, rules, tally)
        if is_copying:
            with progress_bar("Copying", progress) as advance:
                copy_kept(cluster, sources, scored.manifest.reading, judge.blocks(), cuts, workspace, advance)
        if removed is not None:
            write_parts(removed_from(scored, judge.shards(), cuts), removed, guard_formulas)
        page = ""
        if report is not None:
            named = os.fspath(model) if isinstance(model, os.PathLike) else model
            page = page_of(scored, rules, tally, samples_of(scored, tally.shown, named, trust_remote_code))
        if output is not None and is_copying:
            workspace.deliver(output)
        if report is not None:  # it may lie in the output
            write_text(report, page)
    _note_junk(rules, tally)
    table = tally.by_outcome()
    table.attrs["measure"] = rules.measure
    return table


def _check_has_values(scored: Scored, rules: Rules, tally: Tally) -> None:
    if tally.totals.outcome.any():
        return
    fix = "Check its text column."
    if scored.counts.n_scored:
        fix = "Choose another measure. A sampled run has only perplexity."
    names = " and ".join(measure.name for measure in rules.measures)
    raise LogprobeError(f"No document of {scored.folder} has a {names}. {fix}")


def _note_junk(rules: Rules, tally: Tally) -> None:
    """Warn about junk that was kept for want of a rule, which happens only where nothing is ranked."""
    kept = tally.junk_kept()
    for kind, words in _JUNK_IN_WORDS.items():
        if kept[kind] and getattr(rules, f"max_{kind}") is None:
            warn(f"Kept {plural(kept[kind], 'document')} {words}. To remove them, give max_{kind}={JUNK[kind]}.")
    if kept["is_duplicate"] and rules.drop_duplicates is None:
        warn(
            f"Kept {plural(kept['is_duplicate'], 'exact duplicate')} of earlier documents. "
            "To remove them, give drop_duplicates=True."
        )


def _check_targets(
    scored: Scored, rules: Rules, output: Path | None, removed: Path | None, report: Path | None
) -> None:
    """Refuse before the work what would fail after it, or harm the input or the scores."""
    for path in filter(None, (output, removed, report)):
        if path.resolve().is_relative_to(scored.folder.resolve()):
            raise LogprobeError(f"{path} is inside {scored.folder}, which would no longer open. Choose another place.")
    if output is not None:
        is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        if not is_free and not workspace_of(scored, rules, output).is_delivered:
            raise LogprobeError(f"{output} exists and is not an empty folder. Choose a new one.")
        if suffix_of(output.name) in (*TABLE_SUFFIXES, ".txt", ".html"):
            raise LogprobeError(
                f"The output names a folder, which gets a file for each input in that input's format. Leave the suffix "
                f"off {output}, and for the page give report=kept.html."
            )
        check_creatable(output)
    if removed is not None:
        format_of(removed)
        if output is not None and removed.resolve().is_relative_to(output.resolve()):
            raise LogprobeError(f"{removed} would lie among the kept documents. Put it outside {output}.")
        check_no_input(removed, _local_inputs(scored), "the list")
        check_writable(removed)
    if report is not None:
        if report.suffix.lower() not in (".html", ".htm"):
            raise LogprobeError(f"The report is a web page. Give it a name such as {report.stem}.html.")
        check_no_input(report, _local_inputs(scored), "the report")
        if output is None or report.resolve().parent != output.resolve():
            check_writable(report)


def _local_inputs(scored: Scored) -> Iterator[str]:
    return (url for each in scored.manifest.inputs for url in each.places(scored.folder) if is_local(url))
