"""Where a verb's table goes: data to a file or standard output, and notes to standard error."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from rich.console import Console, RenderableType

from logprobe.display import terminal
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError
from logprobe.results import export
from logprobe.results.atomic import check_writable


@dataclass(frozen=True)
class Destination:
    path: Path | None
    format: str | None

    def check(self, inputs: list[str]) -> None:
        """Refuse before the work starts what would fail after it."""
        if self.path is None:
            if self.format == "parquet" and _is_terminal():
                raise LogprobeError("Parquet is not for a terminal. Use -o FILE.parquet.")
            return
        check_writable(self.path)
        if self.format not in (None, export.format_of(self.path)):
            raise LogprobeError(f"--format {self.format} contradicts the name {self.path}. Leave --format out.")
        if self.path.exists() and any(Path(name).exists() and self.path.samefile(name) for name in inputs):
            raise LogprobeError(f"{self.path} is also an input, and would be lost. Give -o another name.")

    def deliver(self, table: pa.Table, figures: list[tuple[str, str]], picture: RenderableType | None = None) -> None:
        """A terminal gets `picture`, or else the table's first rows. Everything else gets the whole table."""
        if self.path is not None:
            export.write_file(table, self.path)
            figures = [*figures, ("wrote", f"{plural(len(table), 'row')} to {self.path}")]
        elif not _is_terminal():
            self._pipe(table)
        elif self.format is not None:
            buffer = io.BytesIO()
            export.write(table, buffer, self.format)
            sys.stdout.write(terminal.harmless(buffer.getvalue().decode()))
        else:
            Console().print(picture or terminal.rows(table), "", terminal.figures(figures), sep="\n")
            return
        Console(stderr=True, width=None if sys.stderr.isatty() else 200).print(terminal.figures(figures))

    def _pipe(self, table: pa.Table) -> None:
        try:
            export.write(table, sys.stdout.buffer, self.format or "tsv")
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise  # the reader has had enough, and typer ends quietly
        except OSError as error:
            raise LogprobeError(f"Can't write to standard output: {error.strerror}. Choose another place.") from error


def _is_terminal() -> bool:
    return sys.stdout.isatty()
