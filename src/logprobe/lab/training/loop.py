"""Take a prepared folder's run from its last checkpoint to its last step."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from logprobe.core.errors import warn
from logprobe.engine.torch.loading import load_torch
from logprobe.engine.training_runs import CHECKPOINT, model_folder
from logprobe.lab.training.batches import Batch, Batches
from logprobe.lab.training.checkpoint import load_checkpoint
from logprobe.lab.training.folder import Schedule, finish, read_manifest
from logprobe.lab.training.journal import Journal, diverged
from logprobe.lab.training.learner import Learner
from logprobe.lab.training.monitor import Row, monitoring
from logprobe.lab.training.prepare import Prepared
from logprobe.lab.training.processes import Processes
from logprobe.lab.training.settings import Settings
from logprobe.lab.training.validation import Validation

_ROWS, _MOST_STEPS_A_ROW = 100, 20  # of the metrics file
_FIRST_ROW: Row = {
    "step": 0,
    "tokens": 0,
    "seconds": 0.0,
    "tokens_per_second": None,
    "learning_rate": None,
    "loss": None,
}


def fit(
    folder: Path,
    prepared: Prepared | None,
    settings: Settings,
    processes: Processes,
    precision: str | None,
    micro_batch_size: int | None,
    progress: bool,
) -> None:
    """Only the leading process has what was `prepared`. It hands each batch to the others."""
    manifest = read_manifest(folder)
    schedule = manifest.schedule
    backend = load_torch(model_folder(folder), device=processes.device)
    learner = Learner(backend, settings, processes, precision, micro_batch_size)
    history = load_checkpoint(folder / CHECKPOINT, learner) if (folder / CHECKPOINT).exists() else []
    last = history[-1] if history else dict(_FIRST_ROW)
    window = schedule.context_length
    processes.add_up([torch.zeros(1, device=processes.device)])  # all have read the folder before it changes
    if prepared is None:
        processes.after_leader(lambda: None)
        for _ in _steps(folder, learner, lambda step: processes.from_leader(None), schedule, last):
            processes.after_leader(lambda: None)
        processes.after_leader(lambda: None)
        return

    training, held_out = prepared.training, prepared.held_out
    batches = Batches(backend, training, window, schedule.mask_probability, settings.seed)
    validation = Validation(backend, held_out, window, schedule.mask_probability, settings.eval_tokens)
    journal = Journal(folder, learner, validation, training.counts(backend.n_logits), history, manifest.version)

    with monitoring(schedule.steps, last["step"], progress) as monitor:

        def batch_at(step: int) -> Batch:
            monitor.stepped(step)
            return processes.from_leader(batches.at(step, schedule.batch_size))

        def keep(row: Row) -> None:
            journal.add(row, validate=schedule.validates_at(row["step"]))
            monitor.logged(row, is_best=row is journal.best)

        monitor.sizes(learner.module.num_parameters(), training.n_learned, held_out.n_learned, journal.unigram_loss)
        if prepared.note:
            monitor.say(prepared.note)
        if training.answers is not None:
            monitor.answers(len(training.answers) // 2, batches.n_cut_prompts, window)
        monitor.begin()
        processes.after_leader(journal.rewrite_metrics if history else partial(keep, last))
        try:
            for row in _steps(folder, learner, batch_at, schedule, last):
                processes.after_leader(partial(keep, row))
        finally:
            journal.plot()
        processes.after_leader(partial(finish, folder))
        monitor.end(journal.best, folder)
    if journal.best["validation_loss"] >= journal.history[0]["validation_loss"]:
        warn("Training never lowered the validation loss. Try a lower learning_rate, or more text.")


def _steps(
    folder: Path, learner: Learner, batch_at: Callable[[int], Any], schedule: Schedule, last: Row
) -> Iterator[Row]:
    """Train, and yield a row of metrics now and then, and wherever a validation is due."""
    every = min(max(1, schedule.steps // _ROWS), _MOST_STEPS_A_ROW)
    losses = []
    tokens = 0
    began = time.perf_counter()
    for step in range(last["step"] + 1, schedule.steps + 1):
        batch = batch_at(step - 1)
        losses.append(learner.step(batch, step - 1, schedule.steps))
        if not math.isfinite(losses[-1]):
            raise diverged(folder, step)
        tokens += int(batch.present.sum())
        if step % every == 0 or schedule.validates_at(step):
            seconds = time.perf_counter() - began
            last = {
                "step": step,
                "tokens": last["tokens"] + tokens,
                "seconds": round(last["seconds"] + seconds, 3),
                "tokens_per_second": round(tokens / seconds, 1),
                "learning_rate": learner.rate,
                "loss": sum(losses) / len(losses),
            }
            yield last
            losses = []
            tokens = 0
            began = time.perf_counter()
