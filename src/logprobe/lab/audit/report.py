"""`Audit`: what an audit found, in words, as a table and as a picture."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from logprobe.core.arrays import Bools, Floats
from logprobe.core.errors import LogprobeError
from logprobe.core.wording import number
from logprobe.results.base import Lines, Result
from logprobe.results.display import report
from logprobe.results.display.paths import short_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRIED = {"future": "later inputs", "batch": "other rows", "padding": "padding", "documents": "other documents"}
_MODES = {"evaluation": "in evaluation mode", "gradients": "with gradients on", "training": "in training mode"}
_VERDICTS = {
    "leaks": "LEAKS",
    "inconclusive": "INCONCLUSIVE",
    "no leak found": "No leak found. That is evidence, not a proof for all inputs.",
}
_TYPES = {"reach": "Int64", "offset": "Int64", "in_float64": "boolean"}
_TYPES |= dict.fromkeys(("change", "tolerance", "noise"), "float64")
_TYPES |= dict.fromkeys(("mode", "layer", "layer_type", "finding", "fix", "input", "output"), "str")
_MOST_CELLS = 32  # along a side of the terminal's grid, whose marks differ without colour too
_LEAK, _PAST, _NONE, _UNTRIED = (" X", "bold #D55E00"), (" o", "#0072B2"), (" .", "dim"), ("  ", "dim")


@dataclass(frozen=True)
class Check:
    """A row of `Audit.checks`."""

    check: str
    mode: str | None
    leaks: bool
    change: float | None = None
    tolerance: float | None = None
    noise: float | None = None
    in_float64: bool | None = None
    reach: int | None = None
    offset: int | None = None
    layer: str | None = None
    layer_type: str | None = None
    finding: str | None = None
    fix: str | None = None
    input: str | None = None
    output: str | None = None


class Audit(Result):
    """This is what `logprobe.audit` returns. Print it for the report.

    Attributes:
        checks: A row for each check that was made (future, batch, padding, documents, labels) in each mode. In an
            inconclusive audit its column `leaks` is empty.
        dependence: How far each output moved when one input alone was changed, as [output position, input position].
            It is 0 within the tolerance, and above the diagonal is the future. If only a long row showed the leak, the
            matrix is that row's, with NaN for the inputs that were not tried.
        settings: What was audited and how, with the cost: `n_rows` in `n_passes`.
    """

    main_table = "checks"
    checks: pd.DataFrame
    dependence: Floats

    @property
    def verdict(self) -> Literal["leaks", "no leak found", "inconclusive"]:
        """Return the verdict. An audit is inconclusive if it found no leak and could not have seen one."""
        return self.summary["verdict"]

    @property
    def leaks(self) -> bool:
        """Say whether any check found a leak. An inconclusive audit has no answer, and raises LogprobeError."""
        if self.verdict == "inconclusive":
            wording = f"The audit of {self.settings['model']} is inconclusive. {' '.join(self.summary['doubts'])}"
            raise LogprobeError(wording, kind="inconclusive")
        return self.verdict == "leaks"

    @property
    def reach(self) -> int:
        """Return how many positions ahead the model was found to see, at most."""
        return self.summary["reach"]

    @property
    def layer(self) -> str | None:
        """Return the name of the first layer at fault: "" for the model's own code, and None if no module leaks."""
        return self.summary["layer"]

    @property
    def fix(self) -> str | None:
        """Return the likely fix of the first leak."""
        return self.summary["fix"]

    @property
    def untried(self) -> dict[str, str]:
        """Return the checks, modes, inputs and outputs that were left out, each with the reason."""
        return self.summary["untried"]

    def assert_no_leak(self) -> None:
        """Raise AssertionError with the report if there is a leak or the audit is inconclusive. This is for tests."""
        __tracebackhide__ = True  # pytest shows the caller's line
        if self.verdict != "no leak found":
            raise AssertionError(repr(self))

    def _page(self, most_tokens: int | None) -> str:
        if self.verdict == "inconclusive":
            verdict = report.verdict("INCONCLUSIVE", " ".join(self.summary["doubts"]))
        elif self.leaks:
            verdict = report.verdict("LEAKS", next(iter(self.checks["finding"].dropna()), ""), "bad")
        else:
            verdict = report.verdict("No leak found.", "That is evidence, not a proof for all inputs.", "good")
        table = self.checks.drop(columns=["layer_type", "finding", "fix"]).dropna(axis=1, how="all").astype(object)
        for name in {"leaks", "in_float64"} & set(table):
            table[name] = table[name].map({True: "yes", False: "no"})
        parts = [
            verdict,
            report.facts((label.capitalize(), value) for label, value in self.lines()[2:]),
            report.heading("Which outputs depend on which inputs"),
            report.picture(self.plot(), "Output positions against input positions; above the diagonal is the future"),
            report.heading("Checks"),
            report.table(table),
        ]
        return report.report(f"Audit of {self.settings['model']}", parts)

    def lines(self) -> Lines:
        rows = self.checks.astype(object).where(self.checks.notna(), None)
        checks = [Check(*row) for row in rows.itertuples(index=False)]
        lines = [("model", self.settings["model"]), ("verdict", _VERDICTS[self.verdict])]
        explained = [check for check in checks if check.finding]
        for check, following in zip(explained, [*explained[1:], None], strict=False):
            amount = "" if check.change is None else f" They move by up to {number(check.change)}."
            lines.append((check.check, f"{check.finding}{amount}"))
            if following is not None and (following.layer, following.fix) == (check.layer, check.fix):
                continue
            if check.layer is not None:
                lines.append(("layer", f"{check.layer or 'the model itself'} ({check.layer_type})"))
            lines.append(("fix", str(check.fix)))
        lines += [("because", doubt) for doubt in self.summary["doubts"]]
        lines.append(("tried", self._describe_trials([check for check in checks if check.mode])))
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.untried.items():
            by_reason.setdefault(reason, []).append(name)
        if by_reason:
            lines.append(("not tried", "; ".join(f"{', '.join(names)} ({why})" for why, names in by_reason.items())))
        lines.append(("cost", f"{self.settings['n_rows']:,} rows in {self.settings['n_passes']:,} passes"))
        return lines

    def _describe_trials(self, measured: list[Check]) -> str:
        kinds = ", ".join(dict.fromkeys(_TRIED[check.check] for check in measured))
        modes = " and ".join(dict.fromkeys(_MODES[str(check.mode)] for check in measured))
        sentences = [f"Changing {kinds} of {self.settings['dtype']} {self.settings['shape']}, {modes}."]
        if not self.summary["doubts"] and not any(check.leaks for check in measured):
            most = max(measured, key=lambda check: check.change or 0)
            if most.change:
                amount = number(most.change) + (" in float64" if most.in_float64 else "")
                sentences.append(f"Outputs moved by {amount} at most, and noise may reach {number(most.tolerance)}.")
            else:
                sentences.append("No output moved that must not.")
        return " ".join([*sentences, *self.summary["remarks"]])

    def _figure(self) -> "Figure":
        return _draw_figure(self.dependence, self.settings["model"], self.verdict)


def build_audit(
    checks: list[Check],
    dependence: Floats,
    doubts: list[str],
    remarks: list[str],
    untried: dict[str, str],
    settings: dict[str, Any],
) -> Audit:
    """Reach the verdict. `doubts` are the reasons why a leak could not have shown, and matter only if none did."""
    table = pd.DataFrame(map(asdict, checks)).astype(_TYPES)
    verdict = "no leak found"
    if any(check.leaks for check in checks):
        verdict, doubts = "leaks", []
    elif doubts:
        verdict = "inconclusive"
        table["leaks"] = pd.Series(pd.NA, table.index, "boolean")
    summary = {
        "verdict": verdict,
        "reach": max(check.reach or 0 for check in checks),
        "layer": next((check.layer for check in checks if check.layer is not None), None),
        "fix": next((check.fix for check in checks if check.fix), None),
        "doubts": doubts,
        "remarks": remarks,
        "untried": untried,
    }
    return Audit({"checks": table}, summary, settings, {"dependence": dependence})


def draw_grid(dependence: Floats) -> RenderableType:
    """Draw `Audit.dependence` for a terminal. A cell may stand for several positions, and shows any leak among them."""
    step = -(-len(dependence) // _MOST_CELLS)
    starts = np.arange(0, len(dependence), step)

    def cells(part: Floats) -> Bools:
        by_row = np.logical_or.reduceat(part > 0, starts, 0)
        return np.logical_or.reduceat(by_row, starts, 1)

    tried = cells(np.where(np.isnan(dependence), 0.0, 1.0))
    marks = _LEAK, _UNTRIED, _PAST, _NONE
    grid = np.select([cells(np.triu(dependence, 1)), ~tried, cells(np.tril(dependence))], [0, 1, 2], default=3)
    scale = "" if step == 1 else f" ({step} positions a cell)"
    lines = [Text(f"output  input →{scale}", "dim")]
    lines.append(Text(" " * 8 + "".join(f"{start:<8}" for start in starts[::4]).rstrip(), "dim"))
    for start, row in zip(starts, grid, strict=True):
        lines.append(Text.assemble((f"{start:>6} ", "dim"), *(marks[cell] for cell in row)))
    legend = Text.assemble(" " * 7, _PAST, " past or present ", _LEAK, " future: a leak ", _NONE, " no effect")
    if not tried.all():
        legend.append("  blank: not tried")
    return Group(*lines, legend)


def _draw_figure(dependence: Floats, title: str, verdict: str) -> "Figure":
    from matplotlib.colors import LinearSegmentedColormap, LogNorm  # matplotlib takes a second to import
    from matplotlib.ticker import MaxNLocator

    from logprobe.results.display.drawing import COLOURS, finish_figure, new_figure, shorten

    is_sampled = np.isnan(dependence).any()
    dependence = np.where(np.isnan(dependence), 0, dependence)
    finite = dependence[(dependence > 0) & np.isfinite(dependence)]
    top = float(finite.max(initial=0)) or 1.0
    least = min(finite.min(initial=top), top / 10)
    norm = LogNorm(10 ** np.floor(np.log10(least)), top)  # from a power of ten, so that two of them are marked
    figure = new_figure(6.6, 4.7)
    axes = figure.subplots()
    parts = [
        (np.triu(dependence, 1), "#F6C9A6", COLOURS[1], "Movement with a later input: a leak"),
        (np.tril(dependence), "#C4DFEE", COLOURS[0], "Movement with a past or present input"),
    ]
    for part, pale, full, label in parts:
        if part.any():
            shades = LinearSegmentedColormap.from_list(label, [pale, full])
            image = axes.imshow(np.ma.masked_equal(part.clip(max=top), 0), shades, norm, interpolation="none")
            figure.colorbar(image, label=label, shrink=0.85, pad=0.02)
            if is_sampled:  # a column of a long row is narrower than a pixel
                outputs, inputs = part.nonzero()
                moved = part[outputs, inputs].clip(max=top)
                axes.scatter(inputs, outputs, s=6, c=moved, marker="s", cmap=shades, norm=norm)
    edges = -0.5, len(dependence) - 0.5
    axes.plot(edges, edges, color="gray", linestyle=":", linewidth=0.8)
    axes.set(xlim=edges, ylim=edges[::-1], aspect="equal", xlabel="Input position", ylabel="Output position")
    axes.set_title(
        f"{shorten(short_name(title), 44)}\n{verdict.capitalize()}" + "; only some inputs were tried" * bool(is_sampled)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    for scale in figure.axes[1:]:  # their labels would be formulas
        scale.yaxis.set_major_formatter("{x:g}")
        scale.minorticks_off()
    return finish_figure(figure)
