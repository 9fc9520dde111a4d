"""`logprobe.audit`: does a model see inputs that it shouldn't?"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.protocol import Model
from logprobe.engine.torch.numerics import seeded
from logprobe.lab.audit import findings, roles, sources
from logprobe.lab.audit.documents import read_documents
from logprobe.lab.audit.example import Example, read_example
from logprobe.lab.audit.inputs import find_lead, other_inputs
from logprobe.lab.audit.labels import Copy, copies, shifts_labels
from logprobe.lab.audit.lengths import shorter_pass
from logprobe.lab.audit.modes import EVALUATION
from logprobe.lab.audit.outputs import find_outputs
from logprobe.lab.audit.preparing import as_load_calls, checked_model, labels_keyword, prepared
from logprobe.lab.audit.report import Audit, Check
from logprobe.lab.audit.subject import Subject
from logprobe.lab.audit.trials import Trials
from logprobe.lab.audit.zeros import zeros_filled
from logprobe.version import __version__


def audit(
    model: Callable[..., Any] | Model | str | os.PathLike[str],
    example: Any = None,
    *,
    time_dim: int = 1,
    batch_dim: int | None = 0,
    labels: Any = None,
    documents: Any = None,
    separator: int | None = None,
    training: bool = True,
    seed: int = 0,
) -> Audit:
    """Change a model's later inputs, other rows, padding and other documents, and see whether outputs move.

    Zeros in weights are given values, as training would, and the model is also tried at its real length, within a
    budget. The model's mode, weights and buffers, and the random state, are afterwards as they were.

    Args:
        model: A torch module, a function, what `load` returns, a hub name or folder, or "file.py:factory". It returns
            an output for each position: a tensor, or a tuple, dict or transformers output that holds some.
        example: An input of ids or floats. A tuple is positional arguments and a dict keyword arguments; each
            that has the output's time axis is changed. With an `attention_mask` or `…key_padding_mask` that marks
            padding, that is checked too. For a language model, by default 32 random tokens.
        time_dim: The example's axis of positions.
        batch_dim: Its axis of rows, or None if it has none.
        labels: What the loss compares each position's output with: class indices, one-hot or soft labels.
        documents: For rows that pack several documents, the number of each position's, to check that they don't see
            one another. By default it is read from the example's `document_ids`, or `position_ids` that restart.
        separator: Instead of `documents`, the id of the token that ends each.
        training: Also try the model in training mode.
        seed: Fixes the changed inputs and the model's own random draws.
    """
    check_seed(seed)
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        with seeded(seed):
            made = sources.from_factory(name) if sources.is_factory(name) else {"model": sources.from_hub(name)}
        given = {"example": example, "labels": labels, "documents": documents, "separator": separator}
        given = {key: value for key, value in given.items() if value is not None}
        if (time_dim, batch_dim) != (1, 0):
            given |= {"time_dim": time_dim, "batch_dim": batch_dim}
        if not training:
            given["training"] = False
        return named_audit(name, **made | given, seed=int(seed))
    name = model.name if isinstance(model, Model) else getattr(model, "name_or_path", "")
    name = str(name or getattr(model, "__name__", type(model).__name__))
    return named_audit(name, model, example, time_dim, batch_dim, labels, documents, separator, training, int(seed))


def check_seed(seed: int) -> None:
    whole_number("seed", seed, 0, 2**32 - 1)


def named_audit(
    name: str,
    model: Any,
    example: Any = None,
    time_dim: int = 1,
    batch_dim: int | None = 0,
    labels: Any = None,
    documents: Any = None,
    separator: int | None = None,
    training: bool = True,
    seed: int = 0,
) -> Audit:
    model = checked_model(model)
    if separator is not None:
        separator = whole_number("separator", separator, 0)
    if example is None:
        if (time_dim, batch_dim) != (1, 0):
            raise LogprobeError("time_dim and batch_dim describe an example. Give one, or leave them out.")
        example = sources.trial_ids(model, None, seed, separator=separator)
    function, arguments = prepared(model, example, labels, seed)
    first = read_example(arguments, roles.in_order(arguments)[0], time_dim, batch_dim)

    with Subject(function, first, seed) as subject:
        if not isinstance(function, nn.Module):
            subject.discover(first)
        with subject.mode(EVALUATION):
            returned = as_load_calls(subject, first) or subject.run(first)
            inputs = find_lead(subject, first, returned.main.shape, time_dim, batch_dim)
            lead = replace(
                inputs.lead, documents=read_documents(inputs.lead, documents, separator), separator=separator
            )
            inputs = replace(inputs, lead=lead)
            copied, is_shifted = _copied_labels(subject, lead, labels)
            shorter = None
            if len(arguments.tensors) > 1 or returned.n_tensors > 1:
                shorter = shorter_pass(subject, lead)
            others, untried_inputs = other_inputs(inputs, shorter)
            outputs, untried_outputs = find_outputs(subject, inputs, returned, shorter)
        examples = [lead, *others]
        names_routes = len(examples) > 1 or not outputs[-1].is_main or bool(inputs.sources)
        limit = sources.stated_length(model, subject.roots)

        def tried() -> Trials:
            trials = Trials(subject, training, names_routes)
            trials.run(examples, outputs)
            trials.run_long(inputs, outputs[0], limit)
            return trials

        trials, checks, filled = _with_zeros_filled(subject, tried)

    assert trials.pictured is not None and trials.pictured.dependence is not None  # noqa: PT018
    remarks = findings.remarks(trials.routes if names_routes else [], trials.same_as_evaluation)
    if trials.long_length:
        remarks.insert(0, findings.remark_on_length(trials.long_length))
    if filled:
        remarks.append(findings.remark_on_zeros(filled))
    if labels is not None:
        checks.append(findings.of_labels(copied, trials.lead_dependence, is_shifted, subject))
        remarks.append(findings.remark_on_labels(is_shifted))
    untried = findings.untried(checks, training) | trials.untried | untried_inputs | untried_outputs
    return Audit(
        trials.pictured.dependence.numpy(),
        _settings(name, lead, trials, subject),
        untried=untried,
        _checks=checks,
        _remarks=remarks,
        _doubts=[] if any(check.leaks for check in checks) else list(trials.doubts.values()),
    )


def _with_zeros_filled(subject: Subject, tried: Callable[[], Trials]) -> tuple[Trials, list[Check], list[str]]:
    """Return the trials, their checks and the weights that were filled. A leak that shows without any filling is
    reported of the model as it is."""
    with zeros_filled(subject.names(), subject.seed) as filled:
        try:
            trials = tried()
        except LogprobeError:
            if not filled:
                raise
            trials = None
    if trials is not None and not (filled and trials.leaking):
        return trials, list(trials.checks.values()), filled
    as_is = tried()
    if trials is None:
        as_is.doubts["zeros"] = (
            f"Weights such as {filled[0]} hold zeros, which could hide a leak, and the model fails with other values "
            "there. Audit it after a step of training, or freeze the weights that are to stay zero."
        )
    if trials is None or trials.leaking <= as_is.leaking:
        return as_is, list(as_is.checks.values()), []
    checks = [
        findings.behind_zeros(check) if check.finding and check.check not in as_is.leaking else check
        for check in trials.checks.values()
    ]
    return trials, checks, filled


def _copied_labels(subject: Subject, example: Example, labels: Any) -> tuple[list[Copy], bool]:
    """Where the labels equal the input, after any shift that the model's loss makes; and whether it makes one."""
    if labels is None:
        return [], False
    copied = copies(example, labels)
    keyword = labels_keyword(subject.model)
    if keyword and any(copy.offset <= 0 for copy in copied) and shifts_labels(subject, example, keyword):
        return [replace(copy, offset=copy.offset + 1) for copy in copied], True
    return copied, False


def _settings(name: str, example: Example, trials: Trials, subject: Subject) -> dict[str, Any]:
    return {
        "model": name,
        "shape": example.shape,
        "dtype": str(example.tensor.dtype).removeprefix("torch."),
        "time_dim": example.axes.time,
        "batch_dim": example.axes.batch,
        "longest": trials.long_length or example.length,
        "training": trials.training,
        "seed": subject.seed,
        "n_rows": subject.n_rows,
        "n_passes": subject.n_passes,
        "logprobe": __version__,
        "torch": str(torch.__version__),
    }
