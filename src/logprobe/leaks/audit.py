"""`logprobe.audit`: does a model see inputs that it shouldn't?"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.backends.model import Model, backend_of
from logprobe.backends.torch.chance import seeded
from logprobe.backends.torch.forward import arguments, placement
from logprobe.backends.torch.loading import unwrapped
from logprobe.backends.torch.twin import twin
from logprobe.checks import whole_number
from logprobe.errors import LogprobeError, warn
from logprobe.leaks import findings, sources
from logprobe.leaks.axes import check_axes, choose_rows, output_axes
from logprobe.leaks.example import Example, as_tensor, read_example
from logprobe.leaks.labels import copies
from logprobe.leaks.probes import Bench, Measured, measure
from logprobe.leaks.report import Audit, Check
from logprobe.leaks.subject import Subject
from logprobe.version import __version__


def audit(
    model: Callable[..., Any] | Model | str | os.PathLike[str],
    example: Any = None,
    *,
    time_dim: int = 1,
    batch_dim: int | None = 0,
    labels: Any = None,
    training: bool = True,
    seed: int = 0,
) -> Audit:
    """Change a model's later inputs, other rows and padding, and see whether outputs move that must not.

    The model's mode, weights and buffers, and the random state, are afterwards as they were.

    Args:
        model: A torch module, a function, what `load` returns, a hub name or folder, or "file.py:factory". It returns
            an output for each position: a tensor, or a tuple, dict or transformers output that holds one.
        example: An input of ids or floats. A tuple is positional arguments and a dict keyword arguments; the first
            is changed. With an `attention_mask` or `…key_padding_mask` that marks padding, that is checked too.
            For a language model, by default 32 random tokens.
        time_dim: The example's axis of positions.
        batch_dim: Its axis of rows, or None if it has none.
        labels: What the loss compares each position's output with: class indices, one-hot or soft labels.
        training: Also try the model in training mode.
        seed: Fixes the changed inputs and the model's own random draws.
    """
    check_seed(seed)
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        with seeded(seed):
            made = sources.from_factory(name) if sources.is_factory(name) else {"model": sources.from_hub(name)}
        given = {key: value for key, value in {"example": example, "labels": labels}.items() if value is not None}
        if (time_dim, batch_dim) != (1, 0):
            given |= {"time_dim": time_dim, "batch_dim": batch_dim}
        if not training:
            given["training"] = False
        return named_audit(name, **made | given, seed=int(seed))
    name = model.name if isinstance(model, Model) else getattr(model, "name_or_path", "")
    name = str(name or getattr(model, "__name__", type(model).__name__))
    return named_audit(name, model, example, time_dim, batch_dim, labels, training, int(seed))


def check_seed(seed: int) -> None:
    whole_number("seed", seed, 0, 2**32 - 1)


def named_audit(
    name: str,
    model: Any,
    example: Any = None,
    time_dim: int = 1,
    batch_dim: int | None = 0,
    labels: Any = None,
    training: bool = True,
    seed: int = 0,
) -> Audit:
    function, given = _prepared(model, example, time_dim, batch_dim, seed)
    copied = None if labels is None else copies(given, labels)
    with Subject(function, given, seed) as subject:
        if not isinstance(function, nn.Module):
            subject.discover()
        with subject.mode(training=False):
            bench, base = _bench(subject)
            measured = measure(bench, base, with_dependence=True)
            check_axes(measured)
            checks = findings.checks(measured, "evaluation", [])
        cautions = findings.cautions(measured)
        same_in_training = False
        if training and subject.roots:
            try:
                in_training, more = _in_training(bench, base, checks)
            except LogprobeError as error:
                cautions.append(f"Training mode was not tried. {error} Or leave it out with training=False.")
            else:
                checks += more
                same_in_training = in_training is None
                if in_training is not None and in_training.leaks("future") and not measured.leaks("future"):
                    measured = in_training  # for the picture
    assert measured.dependence is not None
    if copied is not None:
        checks.append(findings.of_labels(copied, measured.dependence))
    for caution in cautions:
        warn(caution)
    untried = findings.untried(checks)
    if not training:
        untried.append("training mode")
    settings = {
        "model": name,
        "shape": given.shape,
        "dtype": str(given.values.dtype).removeprefix("torch."),
        "time_dim": given.axes.time,
        "batch_dim": given.axes.batch,
        "training": training,
        "seed": seed,
        "n_rows": subject.n_rows,
        "n_passes": subject.n_passes,
        "logprobe": __version__,
        "torch": str(torch.__version__),
    }
    return Audit(
        measured.dependence.numpy(),
        settings,
        _checks=checks,
        _untried=untried,
        _same_in_training=same_in_training,
        _cautions=cautions,
    )


def _prepared(model: Any, example: Any, time_dim: int, batch_dim: int | None, seed: int) -> tuple[Any, Example]:
    if not callable(model) and not isinstance(model, Model):
        raise LogprobeError(
            f"A model is a torch module, a function, a hub name or 'file.py:factory', not {type(model).__name__}."
        )
    if isinstance(model, Model):
        backend_of(model).require("audit", "states")
    if isinstance(model, type):
        raise LogprobeError(f"{model.__name__} is a class. Build the model first: {model.__name__}(…).")
    if isinstance(model, nn.Module):
        model = unwrapped(model)
    if example is None:
        if (time_dim, batch_dim) != (1, 0):
            raise LogprobeError("time_dim and batch_dim describe an example. Give one, or leave them out.")
        example = sources.trial_ids(model, None, seed)
    function = twin(model.module) if isinstance(model, Model) else model  # another thread may be scoring with it
    device = None
    if isinstance(model, Model) or (isinstance(model, nn.Module) and hasattr(model, "config")):
        device = placement(function)[0]
        named = arguments(function)
        if "input_ids" in named and not isinstance(example, tuple | Mapping):
            example = as_tensor(example, "example")
            is_embedded = example.is_floating_point() and "inputs_embeds" in named
            example = {"inputs_embeds": example} if is_embedded else {"input_ids": example}
    return function, read_example(example, time_dim, batch_dim, device)


def _bench(subject: Subject) -> tuple[Bench, Tensor]:
    output = subject.output(subject.example.values)
    axes = output_axes(subject, output)
    rows, output = choose_rows(subject, axes, output)
    bench = Bench(subject, axes, rows)
    return bench, _without_nan(bench, bench.by_position(output))


def _without_nan(bench: Bench, output: Tensor) -> Tensor:
    if output.isnan().any(-1).cpu()[bench.real].any():
        raise LogprobeError(
            "The model returns NaN, which would hide a leak. Check its weights, and that the example is like its "
            "real inputs. Attention gives NaN at a position whose mask hides every position."
        )
    return output


def _in_training(bench: Bench, base: Tensor, earlier: list[Check]) -> tuple[Measured | None, list[Check]]:
    """The measurements and checks in training mode, or none if its outputs are those of evaluation mode."""
    with bench.subject.mode(training=True):
        output = _without_nan(bench, bench.run(bench.rows.original))
        if output.shape == base.shape and not bench.moved(output, base).any():
            return None, []
        measured = measure(bench, output, with_dependence=False)
        return measured, findings.checks(measured, "training", earlier)
