"""`logprobe.ReviewCallback`."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers.trainer_callback import TrainerCallback

from logprobe.analyses.comparing.compare import compare
from logprobe.analyses.comparing.comparison import Comparison, group_names
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.options import whole_number
from logprobe.engine.loading import load
from logprobe.engine.protocol import Model
from logprobe.engine.torch.modules import device_and_dtype
from logprobe.engine.torch.numerics import seeded
from logprobe.lab.training.base_model import have_same_weights, snapshot, without_adapter
from logprobe.lab.training.trainer import log, refuse_sharded

_FIGURES = ("bits_per_byte", "delta_bits_per_byte", "kl")
_BITS, _DELTA = "review_bits_per_byte", "review_delta_bits_per_byte"
_SAME_BASE = 0.01  # bits per byte by which other hardware may move its figure
_NAME_THE_BASE = "Name the model that the run began with: ReviewCallback(…, reference=…)."


class ReviewCallback(TrainerCallback):  # type: ignore[misc]
    """For transformers' `Trainer`: log bits per byte on your texts, and KL from the base, as training goes on.

    The run itself stays exactly as it would have been.

    Args:
        texts: What `logprobe.compare` takes: strings, conversations, or what `logprobe.read` returns.
        group: Also log the figures by group: columns of the table that was read, or a label for each text.
        reference: The base, as a model, a module, a name or a folder. By default a peft model with its adapter
            switched off, or else a copy of the weights at the start.
        every: Steps between reviews. By default there is one at each evaluation. The start and the end always get one.
        tokenizer: By default the Trainer's `processing_class`, or else the one in the model's folder.
        eos: Also score the end of each text or turn. By default in conversations.
        window: The most tokens that the model sees at once.
        align: "end" lays the windows from a text's end.
    """

    def __init__(
        self,
        texts: str | Iterable[Any],
        *,
        group: Any = None,
        reference: Model | nn.Module | str | os.PathLike[str] | None = None,
        every: int | None = None,
        tokenizer: Any = None,
        eos: bool | None = None,
        window: int | None = None,
        align: str = "start",
    ) -> None:
        self._texts = _kept(texts)
        self._options: dict[str, Any] = {"group": _kept(group), "eos": eos, "window": window, "align": align}
        self._reference = reference
        self._every = None if every is None else whole_number("every", every, 1)
        self._tokenizer = tokenizer
        self._first_weights: nn.Module | None = None
        self._is_training = False
        self._reviewed_step: int | None = None  # the latest of this run
        self._earlier_row: dict[str, Any] | None = None  # from before the run was resumed
        self._has_worked = False

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """This is the last that a callback sees of the model before a checkpoint is loaded into it."""
        refuse_sharded(args, given["model"])
        if state.is_world_process_zero:
            self._keep_weights(given["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        module = given["model"]
        refuse_sharded(args, module)
        self._is_training = True
        self._reviewed_step = None
        self._earlier_row = next((row for row in reversed(state.log_history) if _BITS in row), None)
        if not state.is_world_process_zero:
            return
        if state.global_step == 0:
            self._keep_weights(module)
        elif self._needs_copy(module) and (not self._first_weights or have_same_weights(self._first_weights, module)):
            raise LogprobeError(
                f"This run is resumed, and ReviewCallback has seen no weights but the checkpoint's. {_NAME_THE_BASE}"
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The first review. By now every reporter has begun, wherever it stands among the callbacks."""
        if self._reviewed_step is None:
            self._review(args, state, control, given)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._every and state.global_step % self._every == 0:
            self._review(args, state, control, given)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self._every and self._is_training):
            self._review(args, state, control, given)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The last review, at the run's summary. After it the reporters close, and the best model may be loaded."""
        if {"train_loss", "total_flos"} <= given["logs"].keys():
            self._review(args, state, control, given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = False

    def _needs_copy(self, module: nn.Module) -> bool:
        return self._reference is None and without_adapter(module) is None

    def _keep_weights(self, module: nn.Module) -> None:
        self._first_weights = None  # so that two copies are never held
        if self._needs_copy(module):
            self._first_weights = snapshot(module)

    def _review(self, args: Any, state: Any, control: Any, given: dict[str, Any]) -> None:
        step = state.global_step
        if not state.is_world_process_zero or (self._is_training and step == self._reviewed_step):
            return
        self._reviewed_step = step
        try:
            figures = _figures(self._compared(given["model"], given["processing_class"]))
        except LogprobeError as error:
            if not self._has_worked:
                raise
            warn(f"Step {step:,} has no review, and training goes on. {error}")
            return
        self._has_worked = True
        if (earlier := self._earlier_row) is not None:
            self._earlier_row = None
            _check_same_base(earlier, figures, is_named=self._reference is not None)
            if earlier["step"] == step:
                return
        log(figures, args, state, control)

    def _compared(self, module: nn.Module, processor: Any) -> Comparison:
        tokenizer = self._tokenizer or getattr(processor, "tokenizer", processor)
        with seeded(0, {weight.device for weight in module.parameters()}):
            model = load(module, tokenizer=tokenizer, name="model")
            base = self._base(module, model.tokenizer)
            return compare([base, model], self._texts, **self._options, progress=False)

    def _base(self, module: nn.Module, tokenizer: Any) -> Model:
        if isinstance(self._reference, str | os.PathLike):
            device, dtype = device_and_dtype(module)
            self._reference = load(self._reference, tokenizer=tokenizer, device=device, dtype=dtype, name="base")
        reference = self._reference
        if reference is module or (isinstance(reference, Model) and reference.module is module):
            raise LogprobeError("The reference is the very model that is trained. Leave it out, or load it again.")
        if isinstance(reference, Model):
            return reference
        for base in (reference, self._first_weights, without_adapter(module)):
            if base is not None:
                return load(base, tokenizer=tokenizer, name="base")
        raise LogprobeError(f"ReviewCallback has not seen the weights at the start. {_NAME_THE_BASE}")


def _kept(values: Any) -> Any:
    """Every review reads them again."""
    return list(values) if isinstance(values, Iterator) else values


def _figures(comparison: Comparison) -> dict[str, float]:
    """By the names under which they are logged. A figure that there is none of, such as KL across tokenizers, isn't."""
    overall = comparison.models.iloc[1]
    figures = {f"review_{name}": overall[name] for name in _FIGURES}
    groups = comparison.groups
    for number, label in enumerate(group_names(groups)):
        figures |= {f"review_{name}/{label}": groups[name].iloc[number] for name in _FIGURES}
    return {name: float(value) for name, value in figures.items() if not math.isnan(value)}


def _check_same_base(earlier: dict[str, Any], figures: dict[str, float], is_named: bool) -> None:
    """Against a base that we have guessed wrongly, every later figure would hide what the run has forgotten."""
    then, now = (row.get(_BITS, math.nan) - row.get(_DELTA, math.nan) for row in (earlier, figures))
    if abs(now - then) > _SAME_BASE:
        changed = (
            f"The base had {then:.3f} bits per byte before this run was resumed, and has {now:.3f} now, "
            "so it or the texts have changed."
        )
        if not is_named:
            raise LogprobeError(f"{changed} {_NAME_THE_BASE}")
        warn(changed)
