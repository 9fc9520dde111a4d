"""Make the checks for each input and each output, in each mode, and gather what they show."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from logprobe.core.errors import LogprobeError, first_line
from logprobe.lab.audit import findings
from logprobe.lab.audit.axes import check_axes, make_bench
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.inputs import Inputs
from logprobe.lab.audit.long_row import long_bench
from logprobe.lab.audit.modes import EVALUATION, GRADIENTS, TRAINING, Mode
from logprobe.lab.audit.outputs import Output
from logprobe.lab.audit.probes import Bench, Measured, measure
from logprobe.lab.audit.report import Check
from logprobe.lab.audit.subject import Subject


@dataclass
class Trials:
    subject: Subject
    training: bool
    names_routes: bool  # whether there are several inputs or outputs, so that a finding must say which
    checks: dict[tuple[str, str], Check] = field(default_factory=dict)  # by mode and kind
    untried: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)  # why a leak could not have shown, by the cause
    long_length: int | None = None  # of the long row, if one was tried
    first: Measured | None = None
    pictured: Measured | None = None  # the first that sees the future, or else the first
    routes: list[tuple[str, str]] = field(default_factory=list)  # the inputs and outputs that were tried

    @property
    def lead_dependence(self) -> Tensor:
        """How the first output depends on the first input, which is the one that labels are compared with."""
        assert self.first is not None and self.pictured is not None  # noqa: PT018
        is_first_route = self.pictured.bench.rows is self.first.bench.rows
        dependence = (self.pictured if is_first_route else self.first).dependence
        assert dependence is not None
        return dependence

    @property
    def leaking(self) -> set[str]:
        """The kinds of check that found a leak."""
        return {check.check for check in self.checks.values() if check.leaks}

    @property
    def same_as_evaluation(self) -> list[str]:
        """The modes that were run, and needed no checks of their own."""
        measured = {mode for mode, _ in self.checks}
        same = []
        if GRADIENTS.name not in measured and "gradients" not in self.untried:
            same.append(GRADIENTS.name)
        if (
            self.training
            and self.subject.roots
            and TRAINING.name not in measured
            and "training mode" not in self.untried
        ):
            same.append(TRAINING.name)
        return same

    def run(self, examples: list[Example], outputs: list[Output]) -> None:
        """A failure with the first input and output is an error. With another, it is noted as not tried."""
        self.doubts["still"] = findings.STILL
        for example in examples:
            for output in outputs:
                try:
                    self._route(example, output)
                except LogprobeError as error:
                    if self.first is None:
                        raise
                    self.untried[f"{output.name} from input {example.name}"] = _cause(error)

    def run_long(self, inputs: Inputs, output: Output, limit: int | None) -> None:
        """Cut a row of the model's real length in a few places, unless the example has shown the future already."""
        if "future" in self.leaking:
            return
        try:
            with self.subject.mode(EVALUATION):
                found, untried = long_bench(self.subject, inputs, output, limit)
                self.untried |= untried
                if found is None:
                    return
                bench, base = found
                self._record(measure(bench, _without_nan(bench, base), with_dependence=False), EVALUATION, output)
            self.long_length = bench.example.length
            self._in_mode(GRADIENTS, bench, base, output)
            if self.training and self.subject.roots and "training mode" not in self.untried:
                self._in_mode(TRAINING, bench, base, output)
        except LogprobeError as error:
            self.untried["long rows"] = _cause(error)
            if limit is not None:
                self.doubts["long"] = f"The model states {limit:,} positions, but a long row was not tried. {error}"

    def _route(self, example: Example, output: Output) -> None:
        axes = output.axes
        if example.axes.batch is None:
            axes = replace(axes, batch=None)
        name = None if output.is_main else output.name
        with self.subject.mode(EVALUATION):
            bench, base = make_bench(self.subject, example, name, axes, output.size)
            measured = measure(bench, _without_nan(bench, base), with_dependence=True)
            if self.first is None:
                check_axes(measured)
                self.first = self.pictured = measured
            assert measured.dependence is not None
            # The last output has no future to see. Noise that drowns all movement is a doubt of its own.
            moves = measured.dependence[:-1].any() or "noise" in findings.doubts(measured)
            if moves and (not self.routes or output.name == self.routes[0][1]):
                self.doubts.pop("still", None)
            self._record(measured, EVALUATION, output)
        self.routes.append((example.name, output.name))
        self._in_mode(GRADIENTS, bench, base, output)
        if self.training and self.subject.roots:
            try:
                self._in_mode(TRAINING, bench, base, output)
            except LogprobeError as error:
                if measured is not self.first:
                    self.untried[f"{output.name} from input {example.name} in training mode"] = _cause(error)
                    return
                self.untried["training mode"] = _cause(error)
                self.doubts["training"] = f"Training mode was not tried. {error} Or leave it out with training=False."

    def _in_mode(self, mode: Mode, bench: Bench, base: Tensor, output: Output) -> None:
        """A mode that gives the outputs of evaluation mode needs no checks of its own."""
        try:
            with self.subject.mode(mode):
                here = _without_nan(bench, bench.run(bench.rows.original))
                if here.shape != base.shape or bench.moved(here, base).any():
                    self._record(measure(bench, here, with_dependence=False), mode, output)
        except LogprobeError as error:
            if mode.gradients:  # code that calls .numpy(), for one, runs only without them
                self._in_mode(replace(mode, gradients=False), bench, base, output)
            elif mode.training:
                raise
            self.untried.setdefault("gradients", _cause(error))

    def _record(self, measured: Measured, mode: Mode, output: Output) -> None:
        """Of each kind and mode one check is kept: the first that leaks, or else moves at all, or else the first."""
        assert self.pictured is not None
        if measured.leaks("future") and not self.pictured.leaks("future"):
            self.pictured = measured
        self.doubts |= findings.doubts(measured)
        for kind in measured.probes:
            check = findings.check_of(kind, measured, mode, output.name)
            is_known = any(other.leaks and other.check == kind for other in self.checks.values())
            if check.leaks and not is_known:
                check = findings.explained(check, measured, self.names_routes)
            kept = self.checks.get((mode.name, kind))
            if kept is None or _weight(check) > _weight(kept):
                self.checks[mode.name, kind] = check


def _weight(check: Check) -> tuple[bool, bool]:
    return check.leaks, bool(check.change)


def _cause(error: LogprobeError) -> str:
    if error.__cause__ is not None:
        return f"the model failed: {first_line(error.__cause__)}"
    sentence = str(error).partition(". ")[0]
    return sentence[0].lower() + sentence[1:]


def _without_nan(bench: Bench, output: Tensor) -> Tensor:
    if output.isnan().any(-1).cpu()[bench.real].any():
        raise LogprobeError(
            "The model returns NaN, which would hide a leak. Check its weights, and that the example is like its "
            "real inputs. Attention gives NaN at a position whose mask hides every position."
        )
    return output
