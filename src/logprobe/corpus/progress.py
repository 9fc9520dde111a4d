"""Documents done, tokens a second and time left: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress

from logprobe.corpus.folder import Counts

_LOG_SECONDS = 30


@contextmanager
def corpus_progress(
    n_records: int, n_done: int, bytes_left: int, show: bool | None
) -> Iterator[Callable[[Counts, int], None]]:
    """Yields a function to call with the counts and bytes of newly finished work. Rates are those of this run."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    show = is_terminal if show is None else show
    bar = Progress(
        "Scoring",
        BarColumn(20),
        "{task.description}",
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task = bar.add_task(f"{n_done:,} of {n_records:,} documents", total=bytes_left)
    began, logged, total, n_bytes = time.monotonic(), -float(_LOG_SECONDS), Counts(n_documents=n_done), 0

    def advance(counts: Counts, size: int) -> None:
        nonlocal logged, total, n_bytes
        total, n_bytes, seconds = total + counts, n_bytes + size, max(time.monotonic() - began, 1e-6)
        left = timedelta(seconds=round(seconds * max(0, bytes_left - n_bytes) / max(n_bytes, 1)))
        line = (
            f"{total.n_documents + total.n_set_aside:,} of {n_records:,} documents, "
            f"{total.n_scored / seconds:,.0f} tokens/s, {left} left"
        )
        bar.update(task, completed=n_bytes, description=line)
        if show and not is_terminal and seconds - logged >= _LOG_SECONDS:
            print(line, file=sys.stderr, flush=True)
            logged = seconds

    try:
        if show and is_terminal:
            bar.start()
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
