"""What an audit found, in words, as a table and as a picture."""

import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from logprobe.core.arrays import Floats
from logprobe.core.errors import LogprobeError
from logprobe.core.wording import number
from logprobe.io.writing.atomic import write_text
from logprobe.lab.audit import dependence as pictures
from logprobe.results.display import report
from logprobe.results.display.drawing import save_figure
from logprobe.results.display.terminal import printable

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


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `logprobe.audit` returns. Print it for the report.

    Attributes:
        dependence: [output position, input position]: how far the output moved when that input alone was changed,
            or 0 if within the tolerance. Above the diagonal is the future. If only a long row showed the leak, it is
            that row's, with NaN for the inputs that were not tried.
        settings: What was audited and how, with the cost: `n_rows` in `n_passes`.
        untried: The checks, modes, inputs and outputs that were left out, each with the reason.
    """

    dependence: Floats
    settings: dict[str, Any]
    untried: dict[str, str] = field(kw_only=True)
    _checks: list[Check] = field(kw_only=True)
    _remarks: list[str] = field(kw_only=True)
    _doubts: list[str] = field(kw_only=True)

    @property
    def verdict(self) -> Literal["leaks", "no leak found", "inconclusive"]:
        """An audit is inconclusive if it found no leak and could not have seen one."""
        if any(check.leaks for check in self._checks):
            return "leaks"
        return "inconclusive" if self._doubts else "no leak found"

    @property
    def leaks(self) -> bool:
        """Whether any check found a leak. An inconclusive audit has no answer, and raises LogprobeError."""
        if self.verdict == "inconclusive":
            raise LogprobeError(f"The audit of {self.settings['model']} is inconclusive. {' '.join(self._doubts)}")
        return self.verdict == "leaks"

    @property
    def reach(self) -> int:
        """How many positions ahead the model was found to see, at most."""
        return max(check.reach or 0 for check in self._checks)

    @property
    def layer(self) -> str | None:
        """The first layer at fault, by its name in `named_modules`, where "" is the model's own forward code.
        None if nothing leaks, or if the leak is in no module."""
        return next((check.layer for check in self._checks if check.layer is not None), None)

    @property
    def fix(self) -> str | None:
        """The likely fix of the first leak."""
        return next((check.fix for check in self._checks if check.fix), None)

    @property
    def checks(self) -> pd.DataFrame:
        """A row for each check that was made (future, batch, padding, documents, labels) in each mode. In an
        inconclusive audit its column `leaks` is empty."""
        table = pd.DataFrame(map(asdict, self._checks)).astype(_TYPES)
        if self.verdict == "inconclusive":
            table["leaks"] = pd.Series(pd.NA, table.index, "boolean")
        return table

    def assert_no_leak(self) -> None:
        """For a test suite: raise AssertionError, with the report, if there is a leak or it is inconclusive."""
        __tracebackhide__ = True  # pytest shows the caller's line
        if self.verdict != "no leak found":
            raise AssertionError(repr(self))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Which outputs depend on which inputs. `path` may end in png, svg or pdf."""
        return save_figure(pictures.plot(self.dependence, self.settings["model"], self.verdict), path)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report with its picture, as one file that works offline."""
        if self.verdict == "inconclusive":
            verdict = report.verdict("INCONCLUSIVE", " ".join(self._doubts))
        elif self.leaks:
            finding = next((check.finding for check in self._checks if check.leaks and check.finding), "")
            verdict = report.verdict("LEAKS", finding, "bad")
        else:
            verdict = report.verdict("No leak found.", "That is evidence, not a proof for all inputs.", "good")
        table = self.checks.drop(columns=["layer_type", "finding", "fix"])
        table = table.dropna(axis=1, how="all").astype(object)
        for name in {"leaks", "in_float64"} & set(table):
            table[name] = table[name].map({True: "yes", False: "no"})
        parts = [
            verdict,
            report.facts((label.capitalize(), value) for label, value in self._lines()[2:]),
            report.heading("Which outputs depend on which inputs"),
            report.picture(self.plot(), "Output positions against input positions; above the diagonal is the future"),
            report.heading("Checks"),
            report.table(table),
        ]
        write_text(path, report.report(f"Audit of {self.settings['model']}", parts))

    def __repr__(self) -> str:
        return printable("\n".join(["Audit", *(f"  {label:<11}{value}" for label, value in self._lines())]))

    def _lines(self) -> list[tuple[str, str]]:
        lines = [("model", self.settings["model"]), ("verdict", _VERDICTS[self.verdict])]
        told = [check for check in self._checks if check.finding]
        for check, following in zip(told, [*told[1:], None], strict=False):
            amount = "" if check.change is None else f" They move by up to {number(check.change)}."
            lines.append((check.check, f"{check.finding}{amount}"))
            if following is not None and (following.layer, following.fix) == (check.layer, check.fix):
                continue
            if check.layer is not None:
                lines.append(("layer", f"{check.layer or 'the model itself'} ({check.layer_type})"))
            lines.append(("fix", str(check.fix)))
        lines += [("because", doubt) for doubt in self._doubts]
        lines.append(("tried", self._tried()))
        if self.untried:
            lines.append(("not tried", self._not_tried()))
        lines.append(("cost", f"{self.settings['n_rows']:,} rows in {self.settings['n_passes']:,} passes"))
        return lines

    def _tried(self) -> str:
        measured = [check for check in self._checks if check.mode]
        kinds = ", ".join(dict.fromkeys(_TRIED[check.check] for check in measured))
        modes = " and ".join(dict.fromkeys(_MODES[str(check.mode)] for check in measured))
        sentences = [f"Changing {kinds} of {self.settings['dtype']} {self.settings['shape']}, {modes}."]
        if not self._doubts and not any(check.leaks for check in measured):
            most = max(measured, key=lambda check: check.change or 0)
            if most.change:
                precision = " in float64" if most.in_float64 else ""
                amount = number(most.change) + precision
                sentences.append(f"Outputs moved by {amount} at most, and noise may reach {number(most.tolerance)}.")
            else:
                sentences.append("No output moved that must not.")
        return " ".join([*sentences, *self._remarks])

    def _not_tried(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.untried.items():
            by_reason.setdefault(reason, []).append(name)
        return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())


def audit_lines(audit: Audit) -> list[tuple[str, str]]:
    return audit._lines()
