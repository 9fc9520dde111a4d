"""From measurements to checks: what leaked, where, and what to do about it."""

from dataclasses import replace

from torch import Tensor, nn

from logprobe.display.figures import number, plural
from logprobe.leaks import advice
from logprobe.leaks.labels import Copy, visible_copy
from logprobe.leaks.layers import first_at_fault
from logprobe.leaks.probes import Measured
from logprobe.leaks.report import Check

_WANTED = {
    "batch": "other rows (the example has one)",
    "padding": "padding (no mask marks any)",
    "labels": "labels (none given)",
}


def checks(measured: Measured, mode: str, earlier: list[Check]) -> list[Check]:
    """A check for each probe. A leak that an `earlier` check has found isn't traced or told again."""
    known = {check.check for check in earlier if check.leaks}
    names = measured.bench.subject.names()
    made = []
    for kind, probe in measured.probes.items():
        check = Check(
            check=kind,
            mode=mode,
            leaks=measured.leaks(kind),
            change=probe.change,
            tolerance=measured.tolerance,
            noise=measured.noise,
            in_float64=measured.bench.in_float64,
            reach=measured.reach if kind == "future" else None,
        )
        if check.leaks and kind not in known:
            layer = first_at_fault(measured, probe)
            finding, fix = _finding_and_fix(kind, measured, layer)
            ending = ", in training mode only." if earlier else "."
            check = replace(check, finding=finding + ending, fix=fix)
            if layer is not None:
                check = replace(check, layer=names[layer], layer_type=type(layer).__name__)
        made.append(check)
    return made


def _finding_and_fix(kind: str, measured: Measured, layer: nn.Module | None) -> tuple[str, str]:
    if kind == "future":
        finding = f"Outputs see up to {plural(measured.reach, 'position')} ahead"
        return finding, advice.for_future(layer, measured.reach)
    if kind == "batch":
        return "Outputs depend on other rows of the batch", advice.for_batch(layer, measured.mixes_time)
    return "Outputs depend on what the padding holds", advice.FOR_PADDING


def of_labels(copies: list[Copy], dependence: Tensor) -> Check:
    if (copy := visible_copy(copies, dependence)) is None:
        return Check("labels", None, leaks=False)
    where = "at the same position (unshifted)"
    if copy.offset:
        side = "later" if copy.offset > 0 else "earlier"
        where = f"{plural(abs(copy.offset), 'position')} {side}"
    finding = f"{copy.share:.0%} of the labels equal the input {where}, which the model can see."
    return Check("labels", None, leaks=True, offset=copy.offset, finding=finding, fix=advice.for_labels(copy.offset))


def cautions(measured: Measured) -> list[str]:
    """Reasons why a pass would say little."""
    if any(map(measured.leaks, measured.probes)):
        return []
    if measured.noise > 1e-3 * measured.scale:
        return [
            f"Two runs on one input differ by {number(measured.noise)} even with the seeds fixed, so a leak below "
            f"{number(measured.tolerance)} can't be seen. Turn off the model's own source of randomness."
        ]
    if measured.dependence is not None and not measured.dependence.any():
        return [
            "No output moved with any input, so a leak could not have shown. "
            "If the last layer starts at zero, audit after a training step."
        ]
    return []


def untried(made: list[Check]) -> list[str]:
    return [wanted for kind, wanted in _WANTED.items() if all(check.check != kind for check in made)]
