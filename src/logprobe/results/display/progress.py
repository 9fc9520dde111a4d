"""Progress bars on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TimeRemainingColumn

_PATIENCE_SECONDS = 1.5


def has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def hidden_bar(*columns: str | ProgressColumn, quiet: bool = False) -> Iterator[Progress]:
    """A bar that shows once it is started, and leaves no trace in a terminal."""
    console = Console(stderr=True, quiet=quiet)
    bar = Progress(
        *columns,
        console=console,
        transient=console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
    )
    try:
        yield bar
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def progress_bar(label: str, show: bool | None) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with (done, total). The bar appears only once the work has proved long, and with
    `show=None` only in a terminal."""
    show = has_terminal() if show is None else show
    with hidden_bar(label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left") as bar:
        task = bar.add_task(label)
        began = time.monotonic()

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if show and done < total and time.monotonic() - began > _PATIENCE_SECONDS:
                bar.start()

        yield update
