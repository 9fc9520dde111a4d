"""Take a prepared folder's run from its last checkpoint to its last step."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from logprobe.backends.torch.loading import load_torch
from logprobe.errors import warn
from logprobe.training.batches import Batches
from logprobe.training.checkpoint import load_checkpoint
from logprobe.training.folder import CHECKPOINT, TOKENS, Schedule, read_manifest
from logprobe.training.journal import Journal, diverged
from logprobe.training.learner import Learner
from logprobe.training.monitor import Row, monitoring
from logprobe.training.processes import Processes
from logprobe.training.settings import Settings
from logprobe.training.tokens import open_tokens
from logprobe.training.validation import Validation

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
    settings: Settings,
    processes: Processes,
    precision: str | None,
    micro_batch_size: int | None,
    progress: bool,
) -> None:
    schedule = read_manifest(folder).schedule
    backend = load_torch(folder, device=processes.device)
    training = open_tokens(backend.vocabulary, folder / TOKENS / "training", "training" in schedule.answers)
    held_out = open_tokens(backend.vocabulary, folder / TOKENS / "held_out", "held_out" in schedule.answers)
    learner = Learner(backend, settings, processes, precision, micro_batch_size)
    history = load_checkpoint(folder / CHECKPOINT, learner) if (folder / CHECKPOINT).exists() else []
    last = history[-1] if history else dict(_FIRST_ROW)
    window = schedule.context_length
    batches = Batches(backend, training, window, schedule.mask_probability, settings.seed)
    validation = Validation(backend, held_out, window, schedule.mask_probability, settings.eval_tokens)
    journal = Journal(folder, learner, validation, training.counts(backend.n_logits), history)

    with monitoring(schedule.steps, last["step"], progress and processes.leads) as monitor:

        def keep(row: Row) -> None:
            journal.add(row, validate=schedule.validates_at(row["step"]))
            monitor.logged(row, is_best=row is journal.best)

        monitor.sizes(learner.module.num_parameters(), training.n_learned, held_out.n_learned, journal.unigram_loss)
        if training.answers is not None:
            monitor.answers(len(training.answers) // 2, batches.n_cut_prompts, window)
        monitor.begin()
        if history:
            processes.after_leader(journal.rewrite_metrics)
        else:
            processes.after_leader(partial(keep, last))
        try:
            for row in _steps(folder, learner, batches, settings.batch_size, schedule, last, monitor.stepped):
                processes.after_leader(partial(keep, row))
        finally:
            if processes.leads:
                journal.plot()
        if processes.leads:
            monitor.end(journal.best, folder)
    if processes.leads and journal.best["step"] == 0:
        warn(
            f"Training never lowered the validation loss, so {folder} holds the model as it was before. "
            "Try a lower learning_rate, or more text."
        )


def _steps(
    folder: Path,
    learner: Learner,
    batches: Batches,
    size: int,
    schedule: Schedule,
    last: Row,
    stepped: Callable[[int], None],
) -> Iterator[Row]:
    """Train, and yield a row of metrics now and then, and wherever a validation is due."""
    every = min(max(1, schedule.steps // _ROWS), _MOST_STEPS_A_ROW)
    losses = []
    tokens = 0
    began = time.perf_counter()
    for step in range(last["step"] + 1, schedule.steps + 1):
        batch = batches.at(step - 1, size)
        losses.append(learner.step(batch, step - 1, schedule.steps))
        if not math.isfinite(losses[-1]):
            raise diverged(folder, step)
        tokens += int(batch.present.sum())
        stepped(step)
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
