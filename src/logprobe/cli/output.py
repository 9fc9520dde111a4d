"""Where a verb's table goes: data to a file or standard output, and notes to standard error."""

import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich.console import Console, RenderableType

from logprobe.display import terminal
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError
from logprobe.results import export
from logprobe.results.atomic import check_writable
from logprobe.results.charts import PLOT_FORMATS


@dataclass(frozen=True)
class Destination:
    path: Path | None
    format: str | None
    guard_formulas: bool
    plot: Path | None = None
    formats: tuple[str, ...] = export.FORMATS  # what the verb can write to `path`

    @property
    def is_page(self) -> bool:
        return self.path is not None and export.format_of(self.path, self.formats) == "html"

    def check(self, inputs: tuple[str, ...]) -> None:
        """Refuse before the work starts what would fail after it."""
        if self.plot is not None:
            export.format_of(self.plot, PLOT_FORMATS)
            check_writable(self.plot)
        if self.path is None:
            if self.format in export.BINARY and _is_terminal():
                raise LogprobeError(f"{self.format} is not for a terminal. Use -o FILE.{self.format}.")
            return
        check_writable(self.path)
        if self.format not in (None, export.format_of(self.path, self.formats)):
            raise LogprobeError(f"--format {self.format} contradicts the name {self.path}. Leave --format out.")
        if self.path.exists() and any(map(self.path.samefile, inputs)):
            raise LogprobeError(f"{self.path} is also an input, and would be lost. Give -o another name.")

    def deliver(
        self, table: pd.DataFrame, figures: list[tuple[str, str]], picture: RenderableType | None = None
    ) -> None:
        """A terminal gets `picture`, or else the table's first rows. Everything else gets the whole table."""
        if self.path is not None:
            export.write_file(table, self.path, self.guard_formulas)
            figures = [*figures, ("wrote", f"{plural(len(table), 'row')} to {self.path}")]
        elif not _is_terminal():
            self._pipe(table)
        elif self.format is not None:
            buffer = io.BytesIO()
            export.write(table, buffer, self.format, self.guard_formulas)
            sys.stdout.write(terminal.harmless(buffer.getvalue().decode()))
        else:
            Console().print(picture or terminal.rows(table), "", terminal.figures(figures), sep="\n")
            return
        tell(figures)

    def deliver_page(self, write: Callable[[Path], None], figures: list[tuple[str, str]]) -> None:
        """For a result that writes its own kind of file."""
        assert self.path is not None
        write(self.path)
        tell([*figures, ("wrote", str(self.path))])

    def _pipe(self, table: pd.DataFrame) -> None:
        try:
            export.write(table, sys.stdout.buffer, self.format or "tsv", self.guard_formulas)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise  # the reader has had enough, and typer ends quietly
        except OSError as error:
            raise LogprobeError(f"Can't write to standard output: {error.strerror}. Choose another place.") from error


def tell(figures: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in figures)
    for label, value in figures:
        print(terminal.harmless(f"{label:{width}}  {value}"), file=sys.stderr)


def _is_terminal() -> bool:
    return sys.stdout.isatty()
