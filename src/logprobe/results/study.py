"""The page of a study: its effects, the means by region and condition, a suite's predictions, and each item."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from logprobe.core.errors import LogprobeError, gathering_notes
from logprobe.core.wording import plural
from logprobe.inputs.names import CONDITION, ITEM, REGION, called
from logprobe.results.base import Result
from logprobe.results.display import report
from logprobe.results.display.paths import file_names
from logprobe.results.display.report import Part
from logprobe.results.effects import (
    AROUND_CRITICAL,
    NO_PAIRS,
    Observations,
    effects,
    interactions,
    item_differences,
    means,
    observations,
    region_labels,
)
from logprobe.results.groups import users_columns
from logprobe.results.runs import require_whole, surprisal_of
from logprobe.results.settings import InputSettings, Settings

_MOST_LEVELS = 12  # of a column that is taken for a factor unasked
_MOST_WORDS = 60  # of a text that is a stimulus, and is lined up word by word
_MOST_PANELS = 6  # more are shown one at a time
_MOST_VERDICTS = 6
_MOST_EFFECT_COLUMNS = 24
_CONTRAST = ["condition", "level", "reference"]
_SURE_CONDITION = re.compile("cond.*")
_NO_DESIGN = dict.fromkeys(("condition", "item", "reference", "levels", "label"))

Cells = list[tuple[str, float] | None]  # a text and its bits in each column of an item


def study_parts(scores: Result, design: dict[str, Any] | None = None) -> list[Part]:
    """Return the parts of a study's page, or none if the run is no study.

    Args:
        design: The options of `Scores.effects`. By default those that the run has recorded, or that its table shows.
    """
    if design:
        return list(_Study(scores, design).parts())
    recorded = Settings.of(scores.settings).design
    try:
        with gathering_notes():  # they were given when the effects were asked for
            return list(_Study(scores, recorded or {}).parts()) if recorded or _is_study(scores) else []
    except LogprobeError as error:  # the texts are worth showing all the same
        return [report.verdict("No effects", str(error))] if recorded else []


def _is_study(scores: Result) -> bool:
    """Tell whether the texts are stimuli that have regions or conditions."""
    run = Settings.of(scores.settings)
    if run.input is None or run.chat or not len(scores.tables["words"]):
        return False
    require_whole(scores.settings, "A study")
    if "predictions" in scores.tables or run.input.position or run.input.region_marker:
        return True
    has_conditions = len(run.input.column) > 1 or bool(_plain_conditions(scores, run.input))
    is_short = scores.tables["texts"].n_words.max() <= _MOST_WORDS
    return (has_conditions or is_short) if "regions" in scores.tables else (has_conditions and is_short)


def _plain_conditions(scores: Result, roles: InputSettings) -> list[Any]:
    """Return the columns that are plainly factors: by their name, or because they part an item's versions."""
    table = scores.tables["regions"] if "regions" in scores.tables else users_columns(scores)
    if "predictions" in scores.tables:
        files = [name for name in roles.group if name not in ("item_number", "condition_name")]
        return [*files, "condition_name"]
    names = called(CONDITION, table.columns)
    if not called(ITEM, table.columns):
        names = called(_SURE_CONDITION, names)  # a `type` or a `version` may be any data set's
    if items := called(ITEM, roles.group):
        names = [name for name in roles.group if name not in items] or names
    return [name for name in names if 1 < table[name].astype(str).nunique() <= _MOST_LEVELS]


def _plain_label(scores: Result) -> Any:
    """Return the column that names the regions in words, if there is one."""
    table = scores.tables.get("regions", pd.DataFrame())
    names = (name for name in called(REGION, table.columns) if pd.to_numeric(table[name], "coerce").isna().any())
    return next(names, None)


class _Study:
    """A run that is laid out by its design. A panel is a value of the `condition`, and a line in it a `level`."""

    def __init__(self, scores: Result, design: dict[str, Any]) -> None:
        self.scores = scores
        self.roles = Settings.of(scores.settings).input or InputSettings()
        self.has_regions = "regions" in scores.tables
        self.measure = surprisal_of(scores.settings).name
        design = _NO_DESIGN | design
        is_asked = design.pop("interaction", False)
        design["label"] = design["label"] or _plain_label(scores)
        self.has_labels = design["label"] is not None
        design["condition"] = design["condition"] or _plain_conditions(scores, self.roles)
        self.factors = design["condition"]
        found = observations(scores, **design)
        files = file_names(scores.tables["rows"])
        self.units = found.units.replace({"condition": files})
        self.data = found.data.replace({"condition": files})
        self.labels = {name: self._labels(own) for name, own in self.units.groupby("condition", sort=False)}
        self.means = means(self.data, ["condition", "level"])
        self.effects = effects(self.data)
        self.interactions = _interactions(found, is_asked)
        self.leading = self._leading(self.effects)
        self.by_item = self._effects_by_item()

    def parts(self) -> Iterator[Part]:
        yield from self._predictions()
        if "predictions" not in self.scores.tables:  # a suite says itself which differences matter
            yield from self._verdicts()
        yield report.paragraph(self._how())
        panels = list(self.labels)
        if len(panels) > _MOST_PANELS and self.has_regions:
            yield report.choice("panel", "Condition", panels)
            yield from (report.group(self._charts([name]), when={"panel": name}) for name in panels)
        else:
            yield from self._charts(panels)
        yield from self._items()
        tables = {"interactions": self.interactions, "effects": self.effects, "means": self.means}
        for name, table in tables.items():
            if len(table):
                yield report.table(self._tidy(table), name, title=name.capitalize(), noun=name[:-1], own=["region"])
        yield report.heading("All texts")

    def _labels(self, units: pd.DataFrame) -> dict[Any, str]:
        """Return what each region of a panel is called. No two have the same name."""
        names = region_labels(units)
        if not self.has_regions:
            return dict.fromkeys(names.index, "whole text")
        if self.roles.position:
            return {region: f"{region:+}".replace("-", "−") if region else "critical" for region in names.index}
        if not self.has_labels:
            return {region: f"{region:g}" for region in names.index}
        is_plain = names.is_unique and names.all()
        return {region: name if is_plain else f"{region:g} {name}".strip() for region, name in names.items()}

    def _label(self, row: Any) -> str:
        return self.labels.get(row.condition, next(iter(self.labels.values()))).get(row.region, str(row.region))

    def _drawn(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table.region.abs() <= AROUND_CRITICAL] if self.roles.position else table

    def _leading(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each contrast: that of the critical word, or else its largest effect that is clear."""
        if self.roles.position:
            return table[table.region == 0]
        ranked = table.assign(is_clear=(table.ci_low > 0) | (table.ci_high < 0), size=table.delta_bits.abs())
        ranked = ranked.sort_values(["is_clear", "size"], ascending=False)
        return table.loc[ranked.drop_duplicates(_CONTRAST).index].sort_index()

    def _verdicts(self) -> Iterator[Part]:
        if self.effects.empty and self.data["level"].nunique() > 1:
            yield report.verdict("No effects", NO_PAIRS)
        rows = [(row, True) for row in self._leading(self.interactions).itertuples()]
        rows += [(row, False) for row in self.leading.itertuples()]
        for row, is_interaction in rows[:_MOST_VERDICTS]:
            yield self._verdict(row, is_interaction)
        if len(rows) > _MOST_VERDICTS:
            yield report.paragraph(f"These are {_MOST_VERDICTS} of {len(rows):,} contrasts. The tables have them all.")

    def _verdict(self, row: Any, is_interaction: bool) -> Part:
        claim = f"{row.level} is {'more' if row.delta_bits > 0 else 'less'} surprising than {row.reference}"
        if pd.isna(row.ci_low):
            claim = f"Too few items to tell {row.level} from {row.reference}"
        elif row.ci_low <= 0 <= row.ci_high:
            claim = f"No clear difference between {row.level} and {row.reference}"
        if is_interaction:
            clarity = "An" if row.ci_low > 0 or row.ci_high < 0 else "No clear"
            claim = f"{clarity} interaction, ({row.level}) − ({row.reference}),"
        where = ""
        if self.roles.position:
            where = " at the critical word"
        elif self.has_regions:
            where = f" in region {self._label(row)}, where the difference is largest"
        interval = "" if pd.isna(row.ci_low) else f"95% interval {row.ci_low:+.2f} to {row.ci_high:+.2f}, "
        headline = ": ".join(filter(None, [row.condition, f"{row.delta_bits:+.2f} bits"]))
        return report.verdict(headline, f"{claim}{where}".rstrip(",") + f" ({interval}{plural(row.n, 'item')}).")

    def _how(self) -> str:
        named = [self.factors] if isinstance(self.factors, str) else list(map(str, self.factors))
        named += ["the text columns"] * (len(self.roles.column) > 1)
        conditions = f"The conditions are those of {' and '.join(named)}. " if named else ""
        pairing = " Effects are paired by item, and not corrected for their number." * bool(len(self.effects))
        return f"{conditions}Scores are {self.measure} in bits, with 95% intervals over items.{pairing}"

    def _predictions(self) -> Iterator[Part]:
        if (items := self.scores.tables.get("predictions")) is None:
            return
        rows = []
        for suite, own in items.groupby("suite", sort=False):
            for number, formula in enumerate((self.roles.predictions or {}).get(suite, ()), 1):
                holds = own[f"prediction_{number}"]
                rows.append((suite, number, formula, holds.sum(), holds.count(), holds.astype("Float64").mean()))
        n_true, n = int(items.holds.sum()), int(items.holds.count())
        unknown = f" {plural(len(items) - n, 'more item')} can't be judged, for want of a score." * (n < len(items))
        suites = items.suite.unique()
        sentence = f"items bear out all predictions of {suites[0] if len(suites) == 1 else 'their suite'}.{unknown}"
        yield report.verdict(f"{n_true:,} of {n:,}", sentence, "good" if 0 < n == n_true else "plain")
        table = pd.DataFrame(rows, columns=["suite", "prediction", "formula", "holds for", "of", "share"])
        yield report.table(table, "predictions", title="Predictions", noun="prediction", percent=["share"])

    def _charts(self, panels: list[str]) -> Iterator[Part]:
        """Yield a row of charts for the means, and one for the effects. The charts of a row have one scale."""
        x_label = "Word, from the critical word" if self.roles.position else "Region"
        kinds = {f"Mean {self.measure}": self.means, "Effect": self.effects, "Interaction": self.interactions}
        whole_texts = []
        for kind, table in kinds.items():
            if table is not self.interactions:
                table = table[table.condition.isin(panels)]
            if (table := self._drawn(table)).empty:
                continue
            is_effect = "delta_bits" in table
            points = table.rename(columns={"bits": "y", "delta_bits": "y", "ci_low": "low", "ci_high": "high"})
            if kind == "Effect":
                points = points.assign(sets=list(map(self._sorting_by, table.itertuples())))
            options: dict[str, Any] = {"y_label": "Bits", "rule": 0 if is_effect else None}
            if not self.has_regions:
                names = points["level"] + " − " + points.reference if is_effect else points["level"]
                points = points.assign(x=names, series=points.condition)
                whole_texts.append(report.chart(points, kind, across=True, **options))
                continue
            points = points.assign(x=list(map(self._label, table.itertuples())), series=points["level"])
            ends = points[["y", "low", "high"]].stack()
            options |= {"x_label": x_label, "span": (ends.min(), ends.max())}
            charts = []
            for name, own in points.groupby("condition", sort=False):
                title = f"{kind}, against {own.reference.iloc[0]}" if kind == "Effect" else kind
                if kind != "Interaction":  # a level keeps its colour
                    options["series"] = self.means["level"][self.means.condition == name].unique()
                own = own.sort_values("region", kind="stable")
                charts.append(report.chart(own, ": ".join(filter(None, [name, title])), **options))
            options.pop("series", None)
            yield report.group(charts, side_by_side=True)
        if whole_texts:
            yield report.group(whole_texts, side_by_side=True)

    def _column_of(self, row: Any) -> str:
        """Return the name of the column in which the table of items has an effect."""
        return f"{row.level} − {row.reference}" + f" at {self._label(row)}" * self.has_regions

    def _sorting_by(self, row: Any) -> dict[str, Any] | None:
        """Return the state in which the items that have most of an effect come first."""
        if (column := self._column_of(row)) not in self.by_item:
            return None
        order = f"{'down' if row.delta_bits >= 0 else 'up'} {column}"
        return {"items.sort": order, "items.open": None, "items:condition": row.condition or None}

    def _effects_by_item(self) -> pd.DataFrame:
        """Return a row for each condition and item, with the leading effects, and the others if they are few."""
        shown = pd.concat([self.leading, self._drawn(self.effects)])
        if len(set(map(self._column_of, shown.itertuples()))) > _MOST_EFFECT_COLUMNS:
            shown = self.leading.head(_MOST_EFFECT_COLUMNS)
        names = shown[[*_CONTRAST, "region"]].assign(name=list(map(self._column_of, shown.itertuples())))
        differences = item_differences(self.data).merge(names.drop_duplicates())
        table = differences.groupby(["condition", "item", "name"]).bits.first().unstack()
        return table.reindex(columns=names.name.unique())

    def _items(self) -> Iterator[Part]:
        first = self.units.drop_duplicates(["condition", "item"]).head(report.MOST_ROWS + 1)
        table = first[["condition", "item"]].assign(text=self.scores.tables["texts"].text.array[first.text_id])
        table["text"] = table.text.str.slice(0, 300)
        table = table.join(self.by_item, on=["condition", "item"]).reset_index(drop=True)
        predictions = self.scores.tables.get("predictions")
        if predictions is not None and len(predictions) == len(table):
            table.insert(2, "predictions", predictions.holds.map({True: "hold", False: "fail"}))
            table = table.sort_values("predictions", kind="stable")
        keys = list(zip(table.condition, table["item"], strict=True))
        if table["item"].dtype.kind in "iu":  # no column names the items, and rows count from 1
            table["item"] += 1
        line_up = self._line_up()
        table = table.drop(columns=["condition"] * (len(self.labels) == 1))
        yield report.table(table, "items", title="Items", noun="item", own=["item"], details=lambda i: line_up(*keys[i]))
        yield report.legend()

    def _line_up(self) -> Callable[[str, Any], list[Part]]:
        """Return the function that puts the versions of a panel's item one above the other."""
        units = self.units.drop_duplicates(["condition", "level", "item", "region", "wording"])
        is_one_design = "predictions" not in self.scores.tables  # the items of two suites share only their numbers
        by_item = units.groupby("item").indices
        columns = {name: units[name].to_numpy() for name in ("condition", "level", "text_id")}
        cells_of = _regions_of(self.units) if self.has_regions else _words_of(self.scores)
        totals = self.units.groupby("text_id").bits.sum(min_count=1).to_dict()

        def line_up(panel: str, item: Any) -> list[Part]:
            conditions, levels, texts = (values[by_item[item]] for values in columns.values())
            versions = {
                text: ", ".join(filter(None, [condition * is_one_design, level]))
                for condition, level, text in zip(conditions, levels, texts, strict=True)
                if is_one_design or condition == panel
            }
            own = list(map(cells_of, versions))
            heads: list[str] = []
            if self.has_regions:
                regions = sorted({region for each in own for region in each})
                heads = [self.labels[panel].get(region, "") for region in regions]
                rows = [list(map(each.get, regions)) for each in own]
            else:
                rows = _pad_middles([list(each.values()) for each in own])
            lines = zip(versions.values(), rows, map(totals.get, versions), strict=True)
            return [report.aligned(heads, lines, heads.index("critical") if "critical" in heads else None)]

        return line_up

    def _tidy(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a table of `effects.py` without the columns that the design leaves empty."""
        table = table.copy()
        if self.has_labels:
            table.insert(table.columns.get_loc("region") + 1, "label", list(map(self._label, table.itertuples())))
        empty = [name for name in ("condition", "level") if (table[name] == "").all()]
        return table.drop(columns=empty + ["region"] * (not self.has_regions))


def _interactions(found: Observations, is_asked: bool) -> pd.DataFrame:
    """Return the interactions if they are asked for or the design is two by two, and else an empty table."""
    if is_asked:
        return interactions(found)
    if found.n_factors == found.data.condition.nunique() == found.data["level"].nunique() == 2:
        with suppress(LogprobeError):
            return interactions(found)
    return effects(found.data[:0])


def _regions_of(units: pd.DataFrame) -> Callable[[int], dict[Any, tuple[str, float]]]:
    """Return the function that gives a text's regions, by their numbers."""
    rows = units.groupby("text_id").indices
    region, piece, bits = (units[name].to_numpy() for name in ("region", "piece", "bits"))
    return lambda text: {region[i]: (piece[i], bits[i]) for i in rows.get(text, ())}


def _words_of(scores: Result) -> Callable[[int], dict[Any, tuple[str, float]]]:
    """Return the function that gives a text's first words, by their numbers."""
    words = scores.tables["words"]
    words = words[words.word_index < _MOST_WORDS]
    names = {"word_index": "region", "word": "piece", surprisal_of(scores.settings).column: "bits"}
    return _regions_of(words.rename(columns=names))


def _pad_middles(rows: list[Cells]) -> list[Cells]:
    """Pad the shorter texts before the words with which all end, so that those stand in the same columns."""
    endings = zip(*([cell and cell[0] for cell in reversed(row)] for row in rows), strict=False)
    n_shared = next((i for i, words in enumerate(endings) if len(set(words)) > 1), min(map(len, rows)))
    width = max(map(len, rows))
    return [[*row[: len(row) - n_shared], *[None] * (width - len(row)), *row[len(row) - n_shared :]] for row in rows]
