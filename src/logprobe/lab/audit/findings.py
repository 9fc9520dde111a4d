"""From measurements to checks: what leaked, where, and what to do about it."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import number, plural
from logprobe.lab.audit import advice
from logprobe.lab.audit.attention import AttentionWatch
from logprobe.lab.audit.encoders import is_in_encoder
from logprobe.lab.audit.labels import Copy, visible_copy
from logprobe.lab.audit.layers import first_at_fault
from logprobe.lab.audit.modes import Mode
from logprobe.lab.audit.probes import Bench, Measured
from logprobe.lab.audit.report import Check
from logprobe.lab.audit.subject import Subject

STILL = (
    "No output moved with any input, so a leak could not have shown. "
    "Check that the model's output depends on its input, and that the example is like its real inputs."
)
_COARSE = 1e-3  # of the largest output: a tolerance above it could hide a leak that matters
_WANTED = {
    "batch": ("other rows", "the example has one"),
    "padding": ("padding", "no mask marks any"),
    "documents": ("packed documents", "none marked"),
    "labels": ("labels", "none given"),
}
_FINDINGS = {
    "batch": "Outputs depend on other rows of the batch",
    "padding": "Outputs depend on what the padding holds",
    "documents": "Outputs depend on other documents in their row",
}
_ENDINGS = {
    "evaluation": ".",
    "gradients": ", with gradients on or outside torch's fast path.",
    "training": ", in training mode only.",
}
_SAME = {
    "gradients": "Gradients change no output.",
    "training": "Training mode gives the same outputs, dropout aside.",
}


def check_of(kind: str, measured: Measured, mode: Mode, output: str) -> Check:
    return Check(
        check=kind,
        mode=mode.name,
        leaks=measured.leaks(kind),
        change=measured.probes[kind].change,
        tolerance=measured.tolerance,
        noise=measured.noise,
        in_float64=measured.bench.in_float64,
        reach=measured.reach if kind == "future" else None,
        input=measured.bench.example.name,
        output=output,
    )


def explained(check: Check, measured: Measured, names_route: bool) -> Check:
    """A check that leaks, with its finding, layer and fix."""
    layer = first_at_fault(measured, measured.probes[check.check])
    finding = _FINDINGS.get(check.check) or f"Outputs see up to {plural(measured.reach, 'position')} ahead"
    if measured.bench.cuts is not None:
        finding = finding.replace("see up to", "see at least") + f", in a row of {measured.bench.example.length:,}"
    if names_route:
        finding += f", from input {check.input} to {check.output}"
    fix = _fix(check, measured, layer)
    if check.check == "future" and measured.bench.example.may_be_source:
        fix = advice.unless_a_source(measured.bench.example.name, fix)
    check = replace(check, finding=finding + _ENDINGS[str(check.mode)], fix=fix)
    if layer is None:
        return check
    return replace(check, layer=measured.bench.subject.names()[layer], layer_type=type(layer).__name__)


def _fix(check: Check, measured: Measured, layer: nn.Module | None) -> str:
    bench = measured.bench
    roots = bench.subject.roots
    if check.check == "batch":
        return advice.for_batch(layer, measured.mixes_time)
    if check.check == "future" and is_in_encoder(layer, roots):
        return advice.FOR_ENCODER
    if advice.may_attend(layer) and _has_float_mask(bench):
        return advice.FOR_FLOAT_MASK
    if check.check == "padding":
        return advice.FOR_PADDING
    if check.check == "documents":
        return advice.for_documents(layer, roots)
    if check.mode == "gradients":
        return advice.FOR_GRADIENTS
    if advice.is_in_masked_model(layer, roots):
        return advice.FOR_MASKED_MODEL
    return advice.for_future(layer, measured.reach)


def _has_float_mask(bench: Bench) -> bool:
    with suppress(LogprobeError), AttentionWatch() as watch:
        bench.run(bench.rows.original)
    return watch.saw_ones_and_zeros


def of_labels(copies: list[Copy], dependence: Tensor, is_shifted: bool, subject: Subject) -> Check:
    if (copy := visible_copy(copies, dependence)) is None:
        return Check("labels", None, leaks=False)
    where = "at the same position (unshifted)"
    if copy.offset:
        side = "later" if copy.offset > 0 else "earlier"
        where = f"{plural(abs(copy.offset), 'position')} {side}"
    finding = f"{copy.share:.0%} of the labels equal the input {where}, which the model can see."
    fix = advice.for_labels(copy.offset, is_shifted, subject.roots)
    return Check("labels", None, leaks=True, offset=copy.offset, finding=finding, fix=fix)


def remarks(routes: list[tuple[str, str]], same_modes: list[str]) -> list[str]:
    """Sentences on what was tried."""
    sentences = [_SAME[mode] for mode in same_modes]
    if routes:
        inputs, outputs = (", ".join(dict.fromkeys(names)) for names in zip(*routes, strict=True))
        sentences.insert(0, f"Changed: {inputs}. Watched: {outputs}.")
    return sentences


def remark_on_labels(is_shifted: bool) -> str:
    remark = "Labels were compared with the input at every offset."
    if is_shifted:
        remark += " The model's loss shifts them by one, and that was counted: a loss of your own must shift them too."
    return remark


def doubts(measured: Measured) -> dict[str, str]:
    """Return the reasons, by their cause, why this measurement could not have shown a leak."""
    if measured.noise > _COARSE * measured.scale:
        return {
            "noise": f"Two runs on one input differ by {number(measured.noise)} even with the seeds fixed, so a leak "
            f"below {number(measured.tolerance)} can't be seen. Turn off the model's own source of randomness."
        }
    change = max(probe.change for probe in measured.probes.values())
    if not measured.noise and change and measured.tolerance > _COARSE * measured.scale:
        return {
            "precision": f"Outputs that must not move moved by {number(change)}. In half precision that may be "
            "rounding or a leak, and the model doesn't run in float64. Audit it in float32."
        }
    return {}


def behind_zeros(check: Check) -> Check:
    """Return a check that leaks only when the weights that are zero have other values."""
    finding = f"{check.finding} Weights that are still zero hide this, until training moves them."
    return replace(check, finding=finding)


def remark_on_zeros(names: list[str]) -> str:
    others = f" and {plural(len(names) - 1, 'other weight')}" if len(names) > 1 else ""
    return f"The zeros in {names[0]}{others} were given random values, as training would move them."


def remark_on_length(length: int) -> str:
    return f"Later inputs were also changed in {length:,} positions, from a few places."


def untried(made: list[Check], training: bool) -> dict[str, str]:
    kinds = {check.check for check in made}
    reasons = dict(wanted for kind, wanted in _WANTED.items() if kind not in kinds)
    if not training:
        reasons["training mode"] = "left out"
    return reasons
