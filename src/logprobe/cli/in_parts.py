"""`logprobe score -o` on large files, which are read, scored and written a part at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from logprobe.cli.output import Destination, guard_lines, tell
from logprobe.core.errors import LogprobeWarning, merge_notes, warn
from logprobe.core.wording import plural
from logprobe.io.writing.export import write_frames
from logprobe.results.display.terminal import progress_bar
from logprobe.results.lines import summary_lines
from logprobe.results.scores import Scores
from logprobe.scoring.tabulating import ScoredBatch

PART_BYTES = 500_000


def write_in_parts(
    batches: Iterator[ScoredBatch],
    n_texts: int,
    table_of: Callable[[Scores], pd.DataFrame],
    destination: Destination,
    progress: bool | None,
) -> None:
    """Write each batch's rows as they come, so that memory stays flat. The notes and the summary are for all."""
    notes: list[LogprobeWarning] = []
    totals: Any = None
    settings: dict[str, Any] = {}
    n_rows = 0

    def tables() -> Iterator[pd.DataFrame]:
        nonlocal notes, totals, settings, n_rows
        with progress_bar("Scoring", progress) as report:
            for batch in batches:
                scores = batch.scores()
                notes = merge_notes(notes + batch.notes)
                totals = batch.totals if totals is None else totals + batch.totals
                settings = settings or scores.settings
                yield (table := table_of(scores))
                n_rows += len(table)
                report(totals.counts["n_texts"], n_texts)

    assert destination.output is not None
    try:
        n_guarded = write_frames(tables(), destination.output, destination.guard_formulas)
    finally:  # the notes also concern the rows that are kept after a failure
        for note in notes:
            warn(note)
    wrote = ("wrote", f"{plural(n_rows, 'row')} to {destination.output}")
    tell([*summary_lines(totals.summary(), settings), wrote, *guard_lines(n_guarded)])
