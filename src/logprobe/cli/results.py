"""What `logprobe score` is asked to give: which table, summary and plot."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from rich.console import RenderableType

from logprobe.cli.designs import DesignFlags, has_regions
from logprobe.cli.output import Destination, rescuing
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs.arrangement import Texts, arrangement_of
from logprobe.inputs.checks import check_levels
from logprobe.io.columns import find_column
from logprobe.io.writing.atomic import reserve
from logprobe.results import store
from logprobe.results.display import terminal
from logprobe.results.groups import words_with_users_columns
from logprobe.results.lines import critical_lines, prediction_lines, summary_lines
from logprobe.results.runs import is_pseudo
from logprobe.results.scores import NO_PAIRS, NO_REGIONS, NO_TURNS, Scores, table_by


@dataclass(frozen=True)
class Asked:
    by: str | None
    design: DesignFlags
    save: Path | None
    roc: str | None
    positive: str | None
    has_text_measures: bool
    has_token_measures: bool

    def check(self, texts: Texts, destination: Destination) -> None:
        """Refuse before the model runs what would fail after."""
        read = arrangement_of(texts)
        if self.by in (None, "row", "region"):
            destination.check_holds(read.table.frame)
        if self.save is not None:
            self._claim_folder(self.save.expanduser(), texts)
        if (self.by == "region" or self.design.label) and not has_regions(texts):
            raise LogprobeError(NO_REGIONS)
        if self.by == "turn" and read.conversations is None:
            raise LogprobeError(NO_TURNS)
        for name in [*self.design.columns, *{self.roc} - {None, "column"}]:
            column = find_column(read.table.frame.columns, name, read.table.name)
            if name in (self.design.condition or ()) and not read.roles.as_typed:
                check_levels(column, read.table.frame[column])
        if self.by in ("effect", "interaction") and len(read.roles.column) < 2 and not self.design.condition:
            raise LogprobeError(NO_PAIRS)
        if self.has_text_measures and self.save is None and self.by not in (None, "text", "row"):
            raise LogprobeError(
                "--measures, --calibration, --unigrams and --jacobian add to the table of texts. Write that, or --save."
            )
        if self.roc and (self.by or destination.is_page):
            raise LogprobeError("--roc writes a table of its own. Leave out --by, and write it to no page.")

    def table_name(self, texts: Texts) -> str:
        read = arrangement_of(texts)
        if self.by is not None:
            return self.by
        if read.roles.region_marker:
            return "region"
        return "text" if read.table.plain and read.table.file_column is None else "row"

    def note_what_is_lost(self) -> None:
        if self.by != "token" and self.has_token_measures and self.save is None:
            warn("Each token's entropy and likeliest tokens are in the token table. Add --by token to get them.")

    def keep(self, scores: Scores) -> None:
        if self.save is not None:
            with rescuing(scores):
                scores.save(self.save)

    def deliver(self, scores: Scores, texts: Texts, destination: Destination) -> None:
        roles = arrangement_of(texts).roles
        figures = summary_lines(scores.summary, scores.settings) + prediction_lines(scores.predictions)
        if roles.position:  # so that a position that counts otherwise than it was meant to is seen at once
            figures += critical_lines(scores.rows, roles.column)
        if destination.is_page:
            return destination.deliver_page(scores.to_html, scores.rows, figures)
        self.note_what_is_lost()
        with rescuing(scores):
            table = self._table(scores, self.table_name(texts))
        destination.deliver(table, figures, None if self.by or self.roc else self._picture(scores))

    def plotter(self, scores: Scores) -> Callable[[Path], object]:
        if self.roc:
            return partial(scores.plot_roc, label=self.roc, positive=self.positive)
        if scores.layers is not None:
            return scores.plot_layers
        if scores.regions is not None or self.design.condition or self.by in ("effect", "interaction"):
            return partial(scores.plot_regions, **self.design.options)
        return scores.plot

    def _claim_folder(self, folder: Path, texts: Texts) -> None:
        """Reserve the files of the tables that can be foreseen. Saving checks any other when it comes to it."""
        read = arrangement_of(texts)
        optional = {
            "regions": has_regions(texts),
            "turns": read.conversations is not None,
            "layers": self.by == "layer",
            "predictions": read.table.presets is not None and bool(read.table.presets.suites),
        }
        old, new = store.check_folder(folder, ["tokens", "words", "texts", "rows", *filter(optional.get, optional)])
        for path in {folder, *(folder / name for name in old + new)}:
            reserve(path, "--save")

    def _table(self, scores: Scores, by: str) -> pd.DataFrame:
        if self.roc:
            return scores.roc(label=self.roc, positive=self.positive)
        if by in ("effect", "interaction"):
            return scores.effects(**self.design.options, interaction=by == "interaction")
        return words_with_users_columns(scores) if by == "word" else table_by(scores, by)

    def _picture(self, scores: Scores) -> RenderableType:
        if not self.has_text_measures:
            return terminal.coloured_texts(scores.texts, scores.tokens, is_pseudo(scores.settings))
        added = scores.texts.loc[:, "bits_per_byte":].columns[1:]
        return terminal.rows(scores.texts[["text", "n_scored", "perplexity", *added]])
