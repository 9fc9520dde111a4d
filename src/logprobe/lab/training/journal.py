"""What the leading process keeps as a run goes on: the best model, checkpoints, the metrics file and the plot."""

import json
import math
import time
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError
from logprobe.core.statistics import exp
from logprobe.engine.training_runs import CHECKPOINT, METRICS, kept_row, model_folder
from logprobe.io.writing.atomic import write_text
from logprobe.io.writing.values import without_infinities
from logprobe.lab.training.architectures import bias_effect
from logprobe.lab.training.checkpoint import save_checkpoint
from logprobe.lab.training.folder import PLOT, explained, keep_as_best
from logprobe.lab.training.learner import Learner
from logprobe.lab.training.monitor import Row, loss_curve
from logprobe.lab.training.validation import Validation
from logprobe.results.display.drawing import save_figure

_SECONDS_BETWEEN = 30  # checkpoints and plots, apart from those at validations and at the end
_WORK_PER_SAVE = 30  # a large model is saved less often: at most this part of the time goes into it


class Journal:
    def __init__(
        self, folder: Path, learner: Learner, validation: Validation, counts: Ints, history: list[Row], version: int
    ) -> None:
        self._version = version
        self._folder = folder
        self._learner = learner
        self._validation = validation
        self._counts = counts
        self.history = history
        self.unigram_loss = validation.unigram_loss(counts)
        self._save_at = self._plot_at = time.monotonic() + _SECONDS_BETWEEN

    def rewrite_metrics(self) -> None:
        """The file of a stopped run may have run ahead of its checkpoint."""
        with explained(self._folder):
            write_text(self._folder / METRICS, "".join(json.dumps(row) + "\n" for row in self.history))

    @property
    def best(self) -> Row:
        return kept_row(self.history, self._version)

    def add(self, row: Row, validate: bool) -> None:
        """Each file is replaced whole, in an order after any part of which the run can go on."""
        module = self._learner.module
        folder = self._folder
        loss = self._validation.loss() if validate else None
        saves = validate or time.monotonic() > self._save_at
        is_broken = saves and not all(weight.isfinite().all() for weight in module.parameters())
        if is_broken or math.isnan(loss or 0):
            raise diverged(folder, row["step"])
        perplexity = None if loss is None else without_infinities(float(exp(loss)))
        row |= {"validation_loss": loss, "validation_perplexity": perplexity, "bias_spearman": self._bias_spearman()}
        self.history.append(row)
        with explained(folder):
            if validate and row is self.best and row["step"]:  # the untrained model is there already
                keep_as_best(module, folder)
            if saves:
                began = time.monotonic()
                save_checkpoint(folder / CHECKPOINT, self._learner, self.history)
                self._save_at = began + max(_SECONDS_BETWEEN, _WORK_PER_SAVE * (time.monotonic() - began))
            with (folder / METRICS).open("a") as file:
                file.write(json.dumps(row) + "\n")
        if time.monotonic() > self._plot_at:
            self.plot()

    def plot(self) -> None:
        with explained(self._folder):
            save_figure(loss_curve(self.history, self.best, self.unigram_loss), self._folder / PLOT)
        self._plot_at = time.monotonic() + _SECONDS_BETWEEN

    def _bias_spearman(self) -> float | None:
        """How well the head's bias ranks the tokens of the training text by their frequency."""
        if (effect := bias_effect(self._learner.module)) is None:
            return None
        seen = np.flatnonzero(self._counts)
        pair = effect.detach().cpu().numpy()[seen], self._counts[seen]
        varies = all(np.isfinite(values).all() and values.min() < values.max() for values in pair)
        return float(spearmanr(*pair).statistic) if varies else None


def diverged(folder: Path, step: int) -> LogprobeError:
    return LogprobeError(
        f"The loss went to NaN or infinity at step {step:,}. The best model so far stays in {model_folder(folder)}. "
        "Train in a new folder with a lower learning_rate, or with precision float32."
    )
