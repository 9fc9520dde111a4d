"""A progress bar on standard error, which appears only once the work has proved long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

_PATIENCE_SECONDS = 1.5


@contextmanager
def progress_bar(label: str, show: bool | None) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with (done, total). With `show=None` the bar is for terminals only."""
    console = Console(stderr=True)
    if show is None:
        show = sys.stderr is not None and sys.stderr.isatty()
    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left")
    bar = Progress(
        *columns,
        console=console,
        transient=console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
    )
    task, began = bar.add_task(label), time.monotonic()

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if show and done < total and time.monotonic() - began > _PATIENCE_SECONDS:
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
