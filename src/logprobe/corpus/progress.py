"""Documents done, tokens a second and time left: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn

from logprobe.core.wording import plural
from logprobe.corpus.folder import Counts
from logprobe.results.display.terminal import has_terminal, hidden_bar

_LOG_SECONDS = 30
_LONG_READING_BYTES = 100_000_000


def announce_reading(label: str, n_files: int, n_bytes: int, show: bool | None) -> None:
    """A bar moves only when a file is done, which for a large one is long in coming."""
    if n_bytes > _LONG_READING_BYTES and (has_terminal() if show is None else show):
        print(f"{label} {plural(n_files, 'file')}, {n_bytes / 1e9:,.1f} GB, before scoring", file=sys.stderr)


@contextmanager
def corpus_progress(
    n_records: int, n_done: int, bytes_left: int, show: bool | None
) -> Iterator[Callable[[Counts, int], None]]:
    """Yields a function to call with the counts and bytes of newly finished work. Rates are those of this run."""
    is_terminal = has_terminal()
    show = is_terminal if show is None else show
    began = time.monotonic()
    logged = -float(_LOG_SECONDS)
    total = Counts(n_documents=n_done)
    n_bytes = 0

    def advance(counts: Counts, size: int) -> None:
        nonlocal logged, total, n_bytes
        total = total + counts
        n_bytes = n_bytes + size
        seconds = max(time.monotonic() - began, 1e-6)
        left = timedelta(seconds=round(seconds * max(0, bytes_left - n_bytes) / max(n_bytes, 1)))
        line = (
            f"{total.n_documents + total.n_set_aside:,} of {n_records:,} documents, "
            f"{total.n_scored / seconds:,.0f} tokens/s, {left} left"
        )
        bar.update(task, completed=n_bytes, description=line)
        if show and not is_terminal and seconds - logged >= _LOG_SECONDS:
            print(line, file=sys.stderr, flush=True)
            logged = seconds

    with hidden_bar("Scoring", BarColumn(20), "{task.description}") as bar:
        task = bar.add_task(f"{n_done:,} of {n_records:,} documents", total=bytes_left)
        if show and is_terminal:
            bar.start()
        yield advance
