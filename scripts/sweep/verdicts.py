"""Judge logprobe on one model type, in float32 and in bfloat16."""

import traceback
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from media import own_and_found
from models import Case, build, has_context_length, in_bfloat16, window_of
from sizes import CONTEXT
from torch import nn
from trials import CAUSAL, MASKED, Trial, Values, expected_values, found_values, tokenizer_for

import logprobe as lp

RIGHT = "right"
REFUSED = "refused"
WRONG = "WRONG"
CRASHED = "CRASHED"
NOT_BUILT = "not built"
PRECISIONS = ("float32", "bfloat16")

_EXACT = 1e-3  # nats a token, as docs/definitions.md promises
_ROUNDING = 3  # times the mean error of the model's own forward pass in bfloat16
_RULED_OUT = -1e4  # below this, a log-probability only says that the head forbids the token
_SLOW_WAYS = {"one row at a time", "equal-length batches", "full logits", "model's own head"}


@dataclass(frozen=True)
class Verdict:
    word: str
    detail: str


@dataclass(frozen=True)
class _Run:
    """What logprobe gave for each trial."""

    values: list[Values]
    engine: str


def judge(case: Case) -> Iterator[Verdict | None]:
    """A verdict for each precision. None comes before it once the model works, and any failure is logprobe's."""
    if case.group == "with media":
        yield from _judge_with_media(case.model_type)
        return
    masked = case.group == "masked"
    trials = MASKED if masked else CAUSAL
    try:
        module = build(case)
        expected = _own_values(module, trials, masked)
    except Exception as error:
        yield from [Verdict(NOT_BUILT, _described(error))] * len(PRECISIONS)
        return
    yield None
    full = _scored(module, trials, masked)
    yield _judge_float32(full, expected, trials)

    try:
        halved = in_bfloat16(case, module)
        rounded = _own_values(halved, trials, masked)
    except Exception as error:
        yield Verdict(NOT_BUILT, _described(error))
        return
    yield None
    half = _scored(halved, trials, masked)
    yield _judge_bfloat16(half, full, expected, rounded, trials)


def _judge_with_media(family: str) -> Iterator[Verdict | None]:
    trials = [replace(CAUSAL[0], name="texts after media")]
    yield None
    expected, found, engine = own_and_found(family, torch.float32)
    full = _Run([found], engine)
    yield _judge_float32(full, [expected], trials)
    yield None
    rounded, found, engine = own_and_found(family, torch.bfloat16)
    yield _judge_bfloat16(_Run([found], engine), full, [expected], [rounded], trials)


def _own_values(module: nn.Module, trials: list[Trial], masked: bool) -> list[Values]:
    """From copies, because a forward pass changes some models. logprobe too gets one that has never run."""
    window = window_of(deepcopy(module))
    values = [expected_values(deepcopy(module), trial, masked, window) for trial in trials]
    if any(np.isnan(each).any() for each in values):
        raise ValueError("its own forward pass gives NaN")
    return values


def _scored(module: nn.Module, trials: list[Trial], masked: bool) -> _Run | Verdict:
    try:
        model = lp.load(deepcopy(module), tokenizer=tokenizer_for(masked))
        # Only a model without a context length is given a window, so that misjudging one shows.
        window = None if has_context_length(module) else CONTEXT
        scores = [lp.score(model, trial.texts, window=window, progress=False, **trial.options) for trial in trials]
    except lp.LogprobeError as error:
        return Verdict(REFUSED, str(error)[:160])
    except Exception as error:
        return Verdict(CRASHED, _described(error))
    values = [found_values(each, trial) for each, trial in zip(scores, trials, strict=True)]
    return _Run(values, scores[0].settings["engine"])


def _judge_float32(run: _Run | Verdict, expected: list[Values], trials: list[Trial]) -> Verdict:
    if isinstance(run, Verdict):
        return run
    faults = []
    for trial, found, wanted in zip(trials, run.values, expected, strict=True):
        error = _errors(found, wanted).max()
        if not error <= _EXACT:
            faults.append(f"{trial.name}: {error:.2g} nats off")
    return _verdict(faults, run)


def _judge_bfloat16(
    run: _Run | Verdict, full: _Run | Verdict, expected: list[Values], rounded: list[Values], trials: list[Trial]
) -> Verdict:
    """Against float32, logprobe may err by a few times what the model's own forward pass does."""
    if isinstance(run, Verdict):
        return run
    if isinstance(full, Verdict):
        return _verdict(["scored, though it is not in float32"], run)
    rejected = _shortcuts(run) - _shortcuts(full)
    faults = [f"float32 rejects {shortcut}" for shortcut in sorted(rejected)]
    errors = [_errors(found, wanted) for found, wanted in zip(run.values, expected, strict=True)]
    own_error = _errors(np.concatenate(rounded), np.concatenate(expected)).mean()
    # One trial is too short for a mean: rounding may send any token to another expert, which moves it far.
    typical = {f"{trial.name}, median": np.median(each) for trial, each in zip(trials, errors, strict=True)}
    typical["all trials, mean"] = np.concatenate(errors).mean()
    for name, error in typical.items():
        if not error <= _ROUNDING * own_error:
            faults.append(f"{name}: {error:.2g} nats off, and the model itself {own_error:.2g}")
    return _verdict(faults, run)


def _errors(found: Values, wanted: Values) -> Values:
    if found.shape != wanted.shape:
        return np.array([np.inf])
    return np.abs(found.clip(min=_RULED_OUT) - wanted.clip(min=_RULED_OUT))


def _shortcuts(run: _Run) -> set[str]:
    return set(run.engine.split(", ")) - _SLOW_WAYS


def _verdict(faults: list[str], run: _Run) -> Verdict:
    return Verdict(WRONG if faults else RIGHT, "; ".join([*faults, run.engine]))


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:160]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"
