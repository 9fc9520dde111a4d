"""Apply rules to a scored corpus: count, copy what is kept, list what is not, and report."""

from collections.abc import Iterator
from pathlib import Path

from logprobe.corpus.filtering.copying import copy_kept, current_inputs
from logprobe.corpus.filtering.page import page_of
from logprobe.corpus.filtering.ranking import judged, scales_of
from logprobe.corpus.filtering.removed import removed_from
from logprobe.corpus.filtering.rules import Rules
from logprobe.corpus.filtering.samples import samples_of
from logprobe.corpus.filtering.scored import Scored
from logprobe.corpus.filtering.tally import Tally, tally_of
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError
from logprobe.files.names import TABLE_SUFFIXES, is_local, suffix_of
from logprobe.files.writing.atomic import check_creatable, check_no_input, check_writable, write_text
from logprobe.files.writing.export import format_of, write_parts


def filter_corpus(
    scored: Scored,
    rules: Rules,
    *,
    output: Path | None = None,
    removed: Path | None = None,
    report: Path | None = None,
    guard_formulas: bool = False,
    model: str | None = None,
    trust_remote_code: bool = False,
    progress: bool | None = None,
) -> Tally:
    rules.check()
    _check_targets(scored, output, removed, report)
    inputs = current_inputs(scored) if output else []
    scales = scales_of(scored, rules)
    cuts = rules.cuts()
    tally = tally_of(judged(scored, rules, scales), cuts)
    if not tally.totals.outcome.any():
        is_sampled = rules.measure == "bits_per_byte" and scored.counts.n_scored
        fix = "A sampled run has only perplexity: leave --measure out." if is_sampled else "Check its text column."
        raise LogprobeError(f"No document of {scored.folder} has a {rules.measure}. {fix}")
    if removed is not None:
        write_parts(removed_from(scored, judged(scored, rules, scales), cuts), removed, guard_formulas)
    if output is not None:
        with progress_bar("Copying", progress) as copied:
            copy_kept(inputs, scored.manifest.reading, judged(scored, rules, scales), cuts, output, copied)
    if report is not None:
        write_text(report, page_of(scored, rules, tally, samples_of(scored, tally.shown, model, trust_remote_code)))
    return tally


def _check_targets(scored: Scored, output: Path | None, removed: Path | None, report: Path | None) -> None:
    """Refuse before the work what would fail after it, or harm the input or the scores."""
    for path in filter(None, (output, removed, report)):
        if path.resolve().is_relative_to(scored.folder.resolve()):
            raise LogprobeError(f"{path} is inside {scored.folder}, which would no longer open. Choose another place.")
    if output is not None:
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise LogprobeError(f"{output} exists and is not an empty folder. Give -o a new one.")
        if suffix_of(output.name) in (*TABLE_SUFFIXES, ".txt", ".html"):
            raise LogprobeError(
                f"-o names a folder, which gets a file for each input in that input's format. Leave the suffix off "
                f"{output}, and use --report for the page."
            )
        check_creatable(output)
    if removed is not None:
        format_of(removed)
        if output is not None and removed.resolve().is_relative_to(output.resolve()):
            raise LogprobeError(f"{removed} would lie among the kept documents. Put it outside {output}.")
        check_no_input(removed, _local_inputs(scored), "--removed")
        check_writable(removed)
    if report is not None:
        if report.suffix.lower() not in (".html", ".htm"):
            raise LogprobeError(f"The report is a web page. Give it a name such as {report.stem}.html.")
        check_no_input(report, _local_inputs(scored), "--report")
        if output is None or report.resolve().parent != output.resolve():
            check_writable(report)


def _local_inputs(scored: Scored) -> Iterator[str]:
    return (url for each in scored.manifest.inputs for url in each.places(scored.folder) if is_local(url))
